"""Each is a process that loads a model once, and prints the figures of a job's tasks in order."""

"""The parts from which a chat format is made."""

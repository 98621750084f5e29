"""Several models: a worker process for each, behind one address and within one budget."""

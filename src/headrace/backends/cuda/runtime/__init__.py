"""The driver, the compilers, graphs and memory: what every kernel needs to run."""

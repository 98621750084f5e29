"""One package for each operation: its kernels, and the code that lowers and launches them."""

"""llama.cpp's own routes, and fill-in-the-middle."""

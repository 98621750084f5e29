"""Models with real shapes and encodings, and random weights. Needs only gguf and numpy."""

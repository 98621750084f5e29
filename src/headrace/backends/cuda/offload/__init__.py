"""The GPU's expert slots, and how experts reach them."""

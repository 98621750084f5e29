"""The speed tables: measuring them beside llama.cpp and an earlier release, and publishing them."""

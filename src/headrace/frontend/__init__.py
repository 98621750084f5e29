"""From a caller's request to the engine's, and from tokens to text."""

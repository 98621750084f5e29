"""What models are written in: operations, their caches, and traces. No device and no tier."""

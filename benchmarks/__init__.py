"""Run each command from the repository's root, as docs/benchmarks.md describes."""

"""The indexer and sparse attention."""

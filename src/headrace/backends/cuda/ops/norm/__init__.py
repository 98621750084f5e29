"""Norms and sums of rows."""

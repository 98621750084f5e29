"""Matrix products from stored weights."""

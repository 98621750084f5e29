"""Use counts that fade: what the slot pools rank experts by."""

HALF_LIFE = 10  # tokens; longer loses to LRU in small pools

"""Use counts that fade: what the slot pools rank experts by."""

HALF_LIFE = 10  # tokens; longer loses to LRU in small pools
TICKS_PER_TOKEN = 16  # a GPU keeps a count as the time at which it will have decayed to one

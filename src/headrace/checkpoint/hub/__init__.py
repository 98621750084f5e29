"""Models on the Hugging Face hub. One that is complete in the cache needs no network."""

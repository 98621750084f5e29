"""Drafts for speculative decoding."""

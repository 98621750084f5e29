"""Holding a reply to a grammar."""

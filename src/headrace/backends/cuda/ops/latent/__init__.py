"""Latent attention, and its products with one matrix for each head."""

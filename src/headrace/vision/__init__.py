"""Images: reading their files, and the vision tower that turns them into embeddings."""

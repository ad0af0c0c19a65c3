"""Fetches and decodes images and audio, and turns them into embeddings."""

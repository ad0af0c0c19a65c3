"""Images and audio: fetching, decoding, and the towers that turn them into embeddings."""

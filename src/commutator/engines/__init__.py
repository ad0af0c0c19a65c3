"""Engines turn a request into a stream of outputs, and know nothing of the network."""

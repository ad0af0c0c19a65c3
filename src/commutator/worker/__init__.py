"""Serves one engine on the network."""

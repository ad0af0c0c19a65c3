"""Runs a user's Python function as an engine."""

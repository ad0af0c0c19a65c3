"""Joins an input to an engine, and supervises worker processes."""

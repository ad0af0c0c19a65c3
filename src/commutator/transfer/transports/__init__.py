"""Moves the bytes of a transfer once both sides have agreed on it. Each transport blocks its thread."""

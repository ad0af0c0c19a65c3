"""Turns messages into tokens, and tokens into text, reasoning and tool calls."""

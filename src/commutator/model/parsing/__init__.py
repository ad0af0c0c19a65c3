"""Splits a model's output into reasoning, answer and tool calls, as it arrives."""

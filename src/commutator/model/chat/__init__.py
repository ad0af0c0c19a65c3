"""Renders a conversation with a model's chat template."""

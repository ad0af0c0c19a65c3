"""A model's small files: its card, tokenizer and chat template."""

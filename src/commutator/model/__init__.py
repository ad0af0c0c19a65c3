"""Finds a model's files, and reads its card, tokenizer and chat template from them."""

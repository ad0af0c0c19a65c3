"""Reads a GGUF file, and rebuilds from it the config and tokenizer that a model's folder would hold."""

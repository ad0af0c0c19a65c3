"""Reads the quantized weights of a GGUF file for the built-in engine."""

"""Moves tensors straight from one process to another."""

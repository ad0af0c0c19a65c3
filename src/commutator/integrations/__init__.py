"""Adapts commutator to other frameworks."""

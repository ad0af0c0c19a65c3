"""Provides NVIDIA Dynamo's names on top of commutator."""

from importlib.util import find_spec

if find_spec("commutator") is None:
    raise ImportError("This `dynamo` package translates to commutator. In its checkout, run: pip install . ./compat")

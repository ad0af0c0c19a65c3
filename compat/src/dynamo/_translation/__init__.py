"""Translates Dynamo's flags and variables into commutator's. This package is internal."""

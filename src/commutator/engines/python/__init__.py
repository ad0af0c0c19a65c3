"""Engines that are a Python function of the user's."""

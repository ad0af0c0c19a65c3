"""This is the public API for writing components. Import its names from `commutator`."""

"""The public API for writing components. Import its names from `commutator`."""

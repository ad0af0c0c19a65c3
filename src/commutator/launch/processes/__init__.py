"""Starts, supervises and stops processes, whatever they run."""

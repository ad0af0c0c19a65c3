"""Chooses a worker for each request. A state machine with no I/O and no clock."""

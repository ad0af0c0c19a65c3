"""Chooses a worker for each request. It is a state machine with no I/O and no clock."""

"""Sizes pools of workers. It is a state machine with no I/O and no clock."""

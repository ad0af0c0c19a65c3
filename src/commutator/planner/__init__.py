"""Sizes pools of workers. A state machine with no I/O and no clock."""

"""Replays traces on virtual time, through the router and the scheduler that serve live."""

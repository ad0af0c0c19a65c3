"""Starts the workers that a command asks for, in this process or in children."""

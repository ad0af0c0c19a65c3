"""Turns the command line into a deployment, or into one of the tools that inspect it."""

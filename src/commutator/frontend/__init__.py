"""The inputs: HTTP, a terminal, a pipe and batch files."""

"""The inputs that need no network: a terminal, standard input and batch files."""

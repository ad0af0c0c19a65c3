"""One module for each API that clients speak. All of them translate onto the one pipeline."""

"""What every part agrees on: messages, errors, block hashes and the engine interface."""

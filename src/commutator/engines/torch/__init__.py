"""The built-in engine: transformers' model definitions with paged attention plugged in."""

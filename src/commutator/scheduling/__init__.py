"""Does continuous batching as a state machine, free of tensors, token values and clocks."""

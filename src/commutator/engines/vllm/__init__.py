"""vLLM: in the worker's own process, or over its gRPC protocol."""

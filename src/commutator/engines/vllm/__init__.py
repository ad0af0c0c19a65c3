"""Runs vLLM from the worker's own process, or calls it over its gRPC protocol."""

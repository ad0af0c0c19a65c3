"""A distributed LLM inference server. The command line is its public surface; these modules are internal."""

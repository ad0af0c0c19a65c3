"""Implements `python -m dynamo.vllm`."""

from dynamo._translation.commands import run, vllm

if __name__ == "__main__":
    run(vllm)

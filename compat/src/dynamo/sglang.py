"""Implements `python -m dynamo.sglang`."""

from dynamo._translation.commands import run, sglang

if __name__ == "__main__":
    run(sglang)

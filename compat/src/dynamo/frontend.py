"""Implements `python -m dynamo.frontend`."""

from dynamo._translation.commands import frontend, run

if __name__ == "__main__":
    run(frontend)

"""Implements `python -m dynamo.mocker`."""

from dynamo._translation.commands import mocker, run

if __name__ == "__main__":
    run(mocker)

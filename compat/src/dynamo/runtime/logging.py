"""Implements `dynamo.runtime.logging`."""

from commutator.telemetry.logs import set_up_logging
from dynamo._translation.environment import translate_logging


def configure_dynamo_logging(service_name: str | None = None, worker_id: int | None = None) -> None:
    """Sets up the root logger, by DYN_LOG and DYN_LOGGING_JSONL."""
    translate_logging()
    set_up_logging("")

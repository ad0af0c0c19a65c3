"""A distributed LLM inference server. The names here are the public Python API; the modules below are internal."""

from commutator.component.client import Client, Stream
from commutator.component.deployment import Deployment
from commutator.component.endpoint import Endpoint, KvReporter
from commutator.component.runtime import Runtime
from commutator.protocol.errors import Fault, RequestError, SetupError
from commutator.transfer.offer import Offer

__all__ = [
    "Client",
    "Deployment",
    "Endpoint",
    "Fault",
    "KvReporter",
    "Offer",
    "RequestError",
    "Runtime",
    "SetupError",
    "Stream",
]

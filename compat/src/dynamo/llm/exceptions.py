"""Defines the errors that Dynamo's programs raise and catch."""

from commutator import Fault, RequestError
from commutator.frontend.formats.reply import STATUS


class HttpError(RequestError):
    def __init__(self, code: int, message: str) -> None:
        otherwise = Fault.INVALID_REQUEST if 400 <= code < 500 else Fault.INTERNAL
        super().__init__(next((fault for fault, status in STATUS.items() if status == code), otherwise), message)

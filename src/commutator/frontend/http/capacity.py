"""Keeps a frontend's client connections within its limit of open files."""

import logging
import resource
import time
from collections import OrderedDict

from commutator.frontend.http.paced_transport import PacedTransport

log = logging.getLogger(__name__)

_WARN_EVERY_S = 60.0


class Capacity:
    """Closes the connections that have been idle longest, so that a new one can always be accepted."""

    def __init__(self) -> None:
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The reserve is for workers, discovery, media and the process's own files.
        self._max_connections = max(8, self._open_files - max(48, self._open_files // 4))
        # Requests may not take every place. A probe needs one, and a new client needs time to send its request.
        self.max_requests = self._max_connections * 7 // 8
        self.connections: set[PacedTransport] = set()
        self.idle: OrderedDict[PacedTransport, None] = OrderedDict()
        self._next_warning_s = 0.0

    def add(self, transport: PacedTransport) -> None:
        if len(self.connections) >= self._max_connections:
            self._warn()
            # A client that is still reading the end of its answer must not lose it.
            if oldest := next((one for one in self.idle if not one.get_write_buffer_size()), None):
                self.remove(oldest)
                oldest.abort()
        self.connections.add(transport)
        self.idle[transport] = None

    def remove(self, transport: PacedTransport) -> None:
        self.connections.discard(transport)
        self.idle.pop(transport, None)

    def admits_request(self) -> bool:
        if len(self.connections) - len(self.idle) <= self.max_requests:
            return True
        self._warn()
        return False

    def _warn(self) -> None:
        if (now_s := time.monotonic()) >= self._next_warning_s:
            self._next_warning_s = now_s + _WARN_EVERY_S
            log.warning(
                "Clients hold all the connections that this frontend's limit of %d open files allows. It closes idle "
                "ones to make room, and answers 503 beyond %d requests at once. Raise the limit (`ulimit -n`, or "
                "LimitNOFILE in systemd), or add frontends.",
                self._open_files,
                self.max_requests,
            )

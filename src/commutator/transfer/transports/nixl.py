"""Transfers between hosts through NIXL, which uses RDMA where there is some."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

from commutator.transfer.messages import NixlTarget
from commutator.transfer.region import address_of

_POLL_S = 0.0002
_DEADLINE_S = 60.0
_OWNER_DEADLINE_S = 120.0
# An agent is not safe to call from several threads.
_LOCK = threading.RLock()
_LOCK_OF_MOVES = threading.Lock()


def installed() -> bool:
    return find_spec("nixl") is not None


@cache
def _agent(role: str) -> Any:
    """An agent starts on first use, since it opens ports. It cannot be its own peer, so each role has one."""
    from nixl import nixl_agent, nixl_agent_config

    # NIXL's progress thread never sleeps, and would take a core for as long as the process lives.
    config = nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
    return nixl_agent(f"commutator-{role}-{secrets.token_hex(8)}", config)


@contextmanager
def _registered(role: str, view: memoryview) -> Iterator[tuple[Any, Any]]:
    with _LOCK:
        agent = _agent(role)
        registration = agent.register_memory([(address_of(view), len(view), 0, "")], "DRAM")
    try:
        yield agent, registration
    finally:
        with _LOCK:
            agent.deregister_memory(registration)


@contextmanager
def exposed(view: memoryview) -> Iterator[NixlTarget]:
    with _registered("owner", view) as (agent, registration):
        with _LOCK:
            metadata = agent.get_partial_agent_metadata(registration, inc_conn_info=True)
        yield NixlTarget(metadata, address_of(view))


def serve_until_readable(link: socket.socket) -> None:
    """Without RDMA, the owner must answer each read and write. Asking for notifications makes its agent do so."""
    poller, deadline_s = select.poll(), time.monotonic() + _OWNER_DEADLINE_S
    poller.register(link, select.POLLIN)
    while not poller.poll(0):
        if time.monotonic() > deadline_s:
            raise ConnectionError("NIXL did not finish the transfer")
        with _LOCK:
            _agent("owner").get_new_notifs()
        time.sleep(_POLL_S)


@contextmanager
def _turn(check_link: Callable[[], object]) -> Iterator[None]:
    """Whoever cancels a transfer waits for its thread, so that must notice while it is queued."""
    while not _LOCK_OF_MOVES.acquire(timeout=0.01):
        check_link()
    try:
        yield
    finally:
        _LOCK_OF_MOVES.release()


def move(target: NixlTarget, view: memoryview, *, writes: bool, check_link: Callable[[], object]) -> None:
    """Moves take turns: a peer's memory keys can only be forgotten together, and an address may be offered again."""
    with _turn(check_link), _registered("peer", view) as (agent, _):
        remote = agent.add_remote_agent(target.metadata)
        try:
            here, there = (
                agent.get_xfer_descs([(address, len(view), 0)], "DRAM")
                for address in (address_of(view), target.address)
            )
            handle = agent.initialize_xfer("WRITE" if writes else "READ", here, there, remote)
            try:
                state, deadline_s = agent.transfer(handle), time.monotonic() + _DEADLINE_S
                while state == "PROC" and time.monotonic() < deadline_s:
                    check_link()
                    time.sleep(_POLL_S)
                    state = agent.check_xfer_state(handle)
            finally:
                agent.release_xfer_handle(handle)
        finally:
            agent.remove_remote_agent(remote)
    if state != "DONE":
        raise ConnectionError("NIXL did not finish the transfer")

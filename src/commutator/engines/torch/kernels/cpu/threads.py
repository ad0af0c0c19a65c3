"""Runs a list of kernel calls on all of the worker's cores, with no Python between them.

Threads claim a call's tasks one by one, and move on when all are done. No thread is waited for unless it has joined
the run, so a core that is busy with another process only slows the run by its share.
"""

import ctypes
import threading
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from commutator.engines.torch.kernels.cpu.code import I64, Code, Value, Variable
from commutator.engines.torch.kernels.cpu.compiler import CpuTarget, compile_function

SCRATCH_BYTES = 1 << 20
# A call takes this many 64-bit words. Its two counters have the first cache line to themselves.
_CALL_WORDS = 32
_CLAIMED, _DONE, _FUNCTION, _ARGUMENTS = 0, 8, 64, 72
# These are offsets in the memory that the threads share. `_RUN` counts up, and is odd while a run is open.
_RUN, _JOINED, _CALLS, _CALL_COUNT, _TOKENS = 0, 64, 128, 136, 144
# After this many rounds of waiting, a thread offers its core to other processes at each further round.
_SPINS = 256
# After this many rounds, a few milliseconds, an idle thread sleeps.
_IDLE_ROUNDS = 10_000


def _wait(code: Code, target: CpuTarget, rounds: Variable, sched_yield: Value) -> None:
    rounds.value += 1
    if target.has("sse2"):
        code.call("llvm.x86.sse2.pause", ir.VoidType())
    with code.when(rounds.value > _SPINS):
        code.call_address(sched_yield)


def _work(code: Code, target: CpuTarget) -> None:
    shared, scratch, sched_yield = code.arguments
    calls, call_count, tokens = (code.load(shared + offset, I64) for offset in (_CALLS, _CALL_COUNT, _TOKENS))
    with code.loop(calls, calls + call_count * 8 * _CALL_WORDS, 8 * _CALL_WORDS) as call:
        for line in range(64, 8 * _CALL_WORDS, 64):
            code.prefetch(call + 8 * _CALL_WORDS + line)
        tasks, finished, rounds = (Variable(code.value(0)) for _ in range(3))

        def did_a_task() -> Value:
            number = code.atomic_add(call + _CLAIMED, 1)
            tasks.value = code.call_address(
                code.load(call + _FUNCTION, I64), call + _ARGUMENTS, tokens, number, scratch
            )
            return number < tasks.value

        with code.as_long_as(did_a_task):
            finished.value += 1
        code.atomic_add(call + _DONE, finished.value)
        with code.as_long_as(lambda: code.atomic_load(call + _DONE) < tasks.value):
            _wait(code, target, rounds, sched_yield)


def _write_lead(target: CpuTarget, module: Any, name: str) -> None:
    code = Code(module, name, 3)
    shared, _, sched_yield = code.arguments
    calls, call_count = (code.load(shared + offset, I64) for offset in (_CALLS, _CALL_COUNT))
    with code.loop(0, call_count) as number:
        code.store(calls + number * 8 * _CALL_WORDS, code.zeros(2, I64))
    code.atomic_add(shared + _RUN, 1)
    _work(code, target)
    code.atomic_add(shared + _RUN, 1)
    # The counters must not be reset under a thread that is still on its way out.
    rounds = Variable(code.value(0))
    with code.as_long_as(lambda: code.atomic_load(shared + _JOINED) > 0):
        _wait(code, target, rounds, sched_yield)
    code.finish(0)


def _write_follow(target: CpuTarget, module: Any, name: str) -> None:
    """The function that this writes returns once there has been no run for a while."""
    code = Code(module, name, 3)
    shared, _, sched_yield = code.arguments
    rounds, last = Variable(code.value(0)), Variable(code.value(0))
    with code.as_long_as(lambda: rounds.value < _IDLE_ROUNDS):
        run = code.atomic_load(shared + _RUN)
        with code.when((run & 1).equals(1) & run.differs(last.value)):
            code.atomic_add(shared + _JOINED, 1)
            with code.when(code.atomic_load(shared + _RUN).equals(run)):
                _work(code, target)
            code.atomic_add(shared + _JOINED, -1)
            last.value, rounds.value = run, code.value(0)
        _wait(code, target, rounds, sched_yield)
    code.finish(0)


def pack_calls(calls: list[list[int]]) -> Tensor:
    """Each call is a kernel's address and then its arguments."""
    before = [0] * (_FUNCTION // 8)
    return torch.tensor([before + call + [0] * (_CALL_WORDS - len(before) - len(call)) for call in calls])


class Threads:
    def __init__(self, target: CpuTarget, count: int) -> None:
        """The thread that calls `run` is one of the `count`."""
        self.count = count
        signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
        lead, follow = (
            signature(compile_function(target, write.__name__, partial(write, target)))
            for write in (_write_lead, _write_follow)
        )
        self._shared = torch.zeros(24, dtype=torch.int64).numpy()
        self._scratch = torch.empty(count, SCRATCH_BYTES, dtype=torch.uint8)
        sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        own, *others = [(self._shared.ctypes.data, scratch.data_ptr(), sched_yield) for scratch in self._scratch]
        self._lead = partial(lead, *own)
        self._running = threading.Lock()
        self._wanted = [threading.Event() for _ in others]
        for wanted, arguments in zip(self._wanted, others, strict=True):
            threading.Thread(
                target=_follow, args=(wanted, partial(follow, *arguments)), name="kernels", daemon=True
            ).start()

    def run(self, calls: Tensor, tokens: int) -> None:
        with self._running:
            self._shared[_CALLS // 8 : _TOKENS // 8 + 1] = calls.data_ptr(), len(calls), tokens
            for wanted in self._wanted:
                if not wanted.is_set():
                    wanted.set()
            self._lead()


def _follow(wanted: threading.Event, follow: Any) -> None:
    while wanted.wait():
        follow()
        wanted.clear()


@cache
def shared_threads(target: CpuTarget) -> Threads:
    """The process has one set of threads, as many as torch would use."""
    return Threads(target, torch.get_num_threads())

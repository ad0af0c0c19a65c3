"""Runs each routing mode on a trace, side by side."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from functools import partial

from commutator.simulation.baselines import make_router
from commutator.simulation.cluster import Cluster, Replay
from commutator.simulation.results import Goals, Latencies, find_capacity, measure
from commutator.simulation.trace import TraceRequest

_REPORT_S = 0.2


@dataclass(frozen=True)
class Study:
    trace: list[TraceRequest]
    cluster: Cluster
    speedup: float
    goals: Goals = field(default_factory=Goals)
    search_capacity: bool = False
    seed: int = 0


@dataclass
class Finding:
    summary: dict[str, float]
    latencies: Latencies
    # The share of good requests at each speed-up that was tried.
    good_by_speedup: dict[float, float]


def study_mode(study: Study, mode: str, on_progress: Callable[[int], object] = int) -> Finding:
    """`on_progress` gets the count of requests replayed so far."""
    good: dict[float, float] = {}

    def replay(speedup: float) -> tuple[dict[str, float], Latencies]:
        router = make_router(mode, study.cluster.block_size, study.seed)
        before = len(good) * len(study.trace)
        runs = Replay(study.cluster, router).run(study.trace, speedup, lambda done: on_progress(before + done))
        summary, latencies = measure(runs, study.goals)
        good[speedup] = summary["good"]
        return summary, latencies

    summary, latencies = replay(study.speedup)
    if study.search_capacity:
        summary["capacity"] = find_capacity(
            lambda speedup: good[speedup] if speedup in good else replay(speedup)[0]["good"], study.speedup
        )
    return Finding(summary, latencies, good)


def study_modes(study: Study, modes: list[str], on_progress: Callable[[str, int, bool], object]) -> dict[str, Finding]:
    """A process for each core. `on_progress` gets a mode, the requests that it has replayed, and whether it is done."""
    context = multiprocessing.get_context("spawn")
    progress = context.RawArray("q", len(modes))
    with context.Pool(min(len(modes), os.cpu_count() or 1), _start_process, (progress,)) as pool:
        jobs = {mode: pool.apply_async(_study_in_process, (study, mode, place)) for place, mode in enumerate(modes)}
        for job in jobs.values():
            while not job.ready():
                job.wait(_REPORT_S)
                for place, mode in enumerate(modes):
                    on_progress(mode, progress[place], jobs[mode].ready())
        return {mode: job.get() for mode, job in jobs.items()}


_progress: MutableSequence[int] = []


def _start_process(progress: MutableSequence[int]) -> None:
    global _progress
    _progress = progress
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A replay keeps millions of objects alive, and the collector would walk them again and again.
    gc.set_threshold(1_000_000)


def _study_in_process(study: Study, mode: str, place: int) -> Finding:
    return study_mode(study, mode, partial(_progress.__setitem__, place))

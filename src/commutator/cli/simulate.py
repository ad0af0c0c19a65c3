"""`commutator simulate` compares routing modes on a trace, on virtual time."""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from commutator.cli.parser import add_goal_flags, goals_of, size_from, whole_number
from commutator.engines.spec import positive_float, positive_int
from commutator.frontend.tenants.config_file import read_config
from commutator.protocol.errors import SetupError, missing_extra
from commutator.router.split import SplitMode
from commutator.scheduling.timing import Timing
from commutator.simulation.baselines import BASELINES, MODES
from commutator.simulation.study import Finding, Study, study_modes
from commutator.simulation.topology import Topology
from commutator.simulation.trace import read_trace
from commutator.tenancy.tenant import Config

_DEFAULT_MODES = ["kv", *BASELINES, "round-robin"]
_MEASURES = {
    "mean_ttft_ms": ("Mean TTFT", "{:,.0f} ms"),
    "p99_ttft_ms": ("p99 TTFT", "{:,.0f} ms"),
    "mean_itl_ms": ("Mean ITL", "{:,.1f} ms"),
    "reuse": ("Reuse", "{:.1%}"),
    "host_reuse": ("Host", "{:.1%}"),
    "disk_reuse": ("Disk", "{:.1%}"),
    "peer_reuse": ("Peers", "{:.1%}"),
    "recomputed": ("Again", "{:.1%}"),
    "split": ("Split", "{:.0%}"),
    "good": ("Good", "{:.1%}"),
    "refused": ("Refused", "{:,}"),
    "share": ("Share of tokens", "{:.1%}"),
    "worker_hours": ("Worker-hours", "{:.2f}"),
    "capacity": ("Capacity", "{:.2f}"),
}


def _coefficients(text: str) -> tuple[float, float, float]:
    try:
        a, b, c = map(float, text.split(","))
        if math.isfinite(a + b + c):
            return a, b, c
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not three numbers, such as 0,0.02,10")


def _parser() -> argparse.ArgumentParser:
    description = "Replay a trace through the router and the scheduler, on virtual time."
    parser = argparse.ArgumentParser("commutator simulate", description=description, allow_abbrev=False)
    add = parser.add_argument
    add("trace", metavar="TRACE", help="Replay this file in Mooncake's format. `agents` generates traffic instead.")
    modes = f"Try this mode, one of {', '.join(MODES)}. Repeat the flag for several."
    add("--router-mode", action="append", choices=MODES, metavar="MODE", help=modes)
    add("--capacity", action="store_true", help="Find the highest speed-up at which 90%% of requests meet the goals.")
    add("--json", action="store_true", help="Print one JSON object, keyed by mode.")
    add("--plot", type=Path, metavar="FILE", help="Draw the results into this PNG, SVG or PDF file.")
    add("--config", type=Path, metavar="FILE", help="Give the trace's tenants the weights and priorities in this file.")
    add("--no-pulls", action="store_true", help="Workers neither pull prefixes from each other nor hand them over.")
    add_goal_flags(add)
    for flag, kind, default, metavar, meaning in (
        ("--speedup", positive_float, 1.0, "FACTOR", "Make requests arrive this many times as fast"),
        ("--seed", int, 0, "N", "Seed the random choices and the generated traffic"),
        ("--workers", size_from(1), "8", "N", "Simulate this many workers, or let the planner choose within MIN:MAX"),
        ("--worker-start-s", positive_float, Topology.worker_start_s, "S", "A new worker takes this long to start"),
        ("--kv-cache-blocks", positive_int, Topology.blocks, "N", "Each worker has this many KV blocks"),
        ("--kv-cache-block-size", positive_int, Topology.block_size, "N", "A KV block holds this many tokens"),
        ("--kv-host-blocks", whole_number, 0, "N", "Each worker keeps this many blocks in host memory"),
        ("--kv-disk-blocks", whole_number, 0, "N", "Each worker keeps this many blocks on a disk"),
        ("--max-sequences", positive_int, Topology.max_sequences, "N", "A batch holds at most this many requests"),
        ("--max-step-tokens", positive_int, Topology.max_step_tokens, "N", "A step computes at most this many tokens"),
        ("--event-delay-ms", whole_number, 0, "MS", "KV events reach the router this late"),
        ("--prefill-workers", whole_number, 0, "N", "Add this many workers, and try them with and without a split"),
        ("--transfer-us", positive_float, Topology.transfer_token_s * 1e6, "US", "One token's KV moves in this time"),
    ):
        add(flag, type=kind, default=default, metavar=metavar, help=f"{meaning} (default: {float(default):g}).")
    for flag, default_fit, variable in (
        ("--prefill-ms", Timing.prefill, "the number of tokens that it prefills"),
        ("--decode-ms", Timing.decode, "the share of KV blocks in use"),
    ):
        meaning = f"A step takes A x² + B x + C ms, where x is {variable}."
        add(flag, type=_coefficients, default=default_fit, metavar="A,B,C", help=meaning)
    return parser


def simulate(arguments: list[str]) -> int:
    flags = _parser().parse_args(arguments)
    if flags.plot:
        if not find_spec("matplotlib"):
            raise missing_extra("--plot", "plot")
        from commutator.simulation import plot

        plot.check_format(flags.plot)
    study = _study(flags)
    modes = list(
        dict.fromkeys(
            flags.router_mode
            or (["kv"] if flags.prefill_workers or study.cluster.least_workers is not None else _DEFAULT_MODES)
        )
    )
    if flags.prefill_workers:
        modes = [name for mode in modes for name in (mode, *(f"{mode}+{split}" for split in SplitMode))]
    findings = _run(study, modes)
    if flags.json:
        results = {
            mode: {**one.summary, **({"tenants": one.tenants} if one.tenants else {})} for mode, one in findings.items()
        }
        print(json.dumps(results, indent=2))
    else:
        Console().print(_table(study, findings))
        if (first := findings[modes[0]]).tenants:
            Console().print(_tenants_table(modes[0], first))
    if flags.plot:
        plot.plot(study, findings, flags.plot)
    return 0


def _study(flags: argparse.Namespace) -> Study:
    trace = None if flags.trace == "agents" else read_trace(Path(flags.trace).expanduser())
    cluster = Topology(
        flags.workers.most,
        flags.kv_cache_blocks,
        flags.kv_cache_block_size,
        flags.max_sequences,
        flags.max_step_tokens,
        Timing(flags.prefill_ms, flags.decode_ms),
        flags.event_delay_ms / 1000,
        flags.prefill_workers,
        flags.transfer_us / 1e6,
        flags.workers.least if flags.workers.least < flags.workers.most else None,
        flags.worker_start_s,
        read_config(flags.config.expanduser()) if flags.config else Config(),
        flags.kv_host_blocks,
        flags.kv_disk_blocks,
        pulls=not flags.no_pulls,
    )
    known = {tenant.name for tenant in cluster.config.tenants}
    if known and (unknown := {str(one.tenant) for one in trace or () if one.tenant not in (None, "")} - known):
        raise SetupError(f"The trace's tenant {min(unknown)[:64]!r} is not in {flags.config}. Add it there.")
    study = Study(trace, cluster, flags.speedup, goals_of(flags), flags.capacity, flags.seed)
    if not any(map(cluster.fits, study.traffic(study.speedup)[0])):
        raise SetupError("No request of this trace fits in a worker's cache. Raise --kv-cache-blocks.")
    return study


def _run(study: Study, modes: list[str]) -> dict[str, Finding]:
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[note]}"), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bars = {mode: progress.add_task(mode, total=1, note="") for mode in modes}
        finished: set[str] = set()

        def show(mode: str, replayed: float, done: bool) -> None:
            replays, part = divmod(replayed, 1)
            note = f"replay {replays + 1:.0f}" if study.search_capacity else ""
            progress.update(bars[mode], completed=1 if done else part, note=note)
            if done and mode not in finished and not console.is_terminal:
                finished.add(mode)
                console.out(f"{mode} is done ({len(finished)} of {len(modes)}).", highlight=False)

        return study_modes(study, modes, show)


def _table(study: Study, findings: dict[str, Finding]) -> Table:
    first = next(iter(findings.values())).summary
    prefill = study.cluster.prefill_workers
    least = study.cluster.least_workers
    shown = {"split": prefill > 0, "worker_hours": least is not None}
    for key in ("host_reuse", "disk_reuse", "peer_reuse", "refused"):
        shown[key] = any(finding.summary[key] for finding in findings.values())
    keys = [key for key in _MEASURES if key in first and shown.get(key, True)]
    size = f"{'' if least is None else f'{least + prefill} to '}{study.cluster.workers + prefill}"
    title = f"{first['requests']:,} requests on {size} workers, at speed-up {study.speedup:g}"
    caption = f"Good: first token within {study.goals.ttft_ms:,} ms, then {study.goals.itl_ms} ms a token."
    caption += " Again: prompt tokens that were computed although some worker had done so before."
    if prefill:
        caption += f" In the modes with a +, {prefill} of the workers only prefill."
    if shown["refused"]:
        caption += " A request is refused if it fits in no cache, or would wait too long. Latencies leave those out."
    # The measures are too many to stand side by side in 80 columns.
    table = Table(
        "", *(Column(mode, justify="right", overflow="fold") for mode in findings), title=title, caption=caption
    )
    for key in keys:
        label, form = _MEASURES[key]
        table.add_row(label, *(form.format(finding.summary[key]) for finding in findings.values()))
    return table


def _tenants_table(mode: str, finding: Finding) -> Table:
    keys = ("mean_ttft_ms", "p99_ttft_ms", "good", "refused", "share")
    table = Table(
        "Tenant", *(Column(_MEASURES[key][0], justify="right") for key in keys), title=f"Tenants, with {mode}"
    )
    for name, summary in finding.tenants.items():
        table.add_row(Text(name or "(none)"), *(_MEASURES[key][1].format(summary[key]) for key in keys))
    return table

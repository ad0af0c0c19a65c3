import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commutator.cli.simulate import simulate
from commutator.protocol.errors import SetupError
from commutator.router.router import Router
from commutator.scheduling.scheduler import Scheduler
from commutator.simulation.agents import agent_trace
from commutator.simulation.baselines import MODES
from commutator.simulation.cluster import Replay
from commutator.simulation.results import find_capacity
from commutator.simulation.study import Study, study_mode
from commutator.simulation.topology import Topology
from commutator.simulation.trace import TraceRequest, block_hashes, read_trace

SMALL = Topology(workers=3, blocks=48, block_size=64, max_sequences=4, max_step_tokens=700)
LINE = '{"timestamp": 5, "input_length": 600, "output_length": 50, "hash_ids": [0, 1]}'
REQUESTS = st.builds(
    TraceRequest,
    st.integers(0, 3000).map(lambda number: number * 1.0137),
    st.integers(1, 1500),
    st.integers(0, 400),
    st.lists(st.integers(0, 1), max_size=3).map(tuple),
)
TRACES = st.lists(REQUESTS, min_size=1, max_size=25).map(lambda trace: sorted(trace, key=lambda one: one.timestamp))


def replay(trace, mode="kv", cluster=SMALL):
    router = Router(MODES[mode], cluster.block_size, 0)
    return Replay(cluster, router).run(trace, 1), router


def test_one_request_takes_the_time_of_its_steps():
    (first, second), _ = replay([TraceRequest(0, 1000, 3, (0, 1)), TraceRequest(9000, 1000, 1, (0, 2))])
    timing, used = SMALL.timing, 16 / 48
    decode_s = (-25.74 * used**2 + 54.01 * used + 5.74) / 1000
    assert first.first_token_s == pytest.approx((timing.prefill_ms(700) + timing.prefill_ms(300)) / 1000 + decode_s)
    assert first.ended_s - first.first_token_s == pytest.approx(2 * decode_s)
    assert (first.cached_tokens, second.cached_tokens) == (0, 512)


@given(TRACES, st.sampled_from(list(MODES)), st.sampled_from([0, 0.1]), st.sampled_from([0, 10, 100]))
@settings(max_examples=60)
def test_every_request_ends_and_every_booking_is_returned(trace, mode, delay_s, host_blocks):
    runs, router = replay(trace, mode, replace(SMALL, event_delay_s=delay_s, host_blocks=host_blocks, disk_blocks=60))
    assert all(run.arrived_s < run.first_token_s <= run.ended_s < 1000 for run in runs)
    assert not any(load.requests or load.queued_tokens or load.context_tokens for load in router.loads.values())


@given(TRACES)
@settings(max_examples=40)
def test_skipping_quiet_steps_changes_no_time(trace):
    def times():
        runs, _ = replay(trace, "round-robin")
        return [time_s for run in runs for time_s in (run.first_token_s, run.ended_s)]

    skipped = times()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "quiet_steps", lambda self: 0)
        assert skipped == pytest.approx(times())


def test_blocks_are_shared_as_far_as_the_ids_agree():
    first, second = (block_hashes(TraceRequest(0, 1100, 200, (7, n, 9)), n, 64) for n in (1, 2))
    assert (len(first), len(set(first)), len(set(first) & set(second)), first[:8]) == (20, 20, 8, second[:8])


def test_kv_beats_the_published_rules_on_agent_traffic():
    study = Study(None, Topology(workers=3, blocks=2048, block_size=512), 0.6, seed=3)
    results = {mode: study_mode(study, mode).summary for mode in ("kv", "two-tier", "lmetric", "dynamo")}
    assert min(results, key=lambda mode: results[mode]["mean_ttft_ms"]) == "kv"
    assert results["kv"] == study_mode(study, "kv").summary


@pytest.mark.parametrize("seed", range(3))
def test_a_higher_speedup_of_agents_only_adds_requests(seed):
    fewer, more = (
        Counter((request.input_length, request.output_length) for request in agent_trace(seed, speedup))
        for speedup in (1, 1.02)
    )
    assert fewer < more


@pytest.mark.parametrize("start", [0.01, 1, 7.2, 500])
def test_capacity_is_found_from_any_start(start):
    assert 7 / 1.02 <= find_capacity(lambda speedup: float(speedup <= 7), start) <= 7
    assert find_capacity(lambda speedup: 0.0, start) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_may_be_unsorted_and_saved_by_any_tool(tmp_path, encoding):
    earlier = '{"timestamp": "1.5", "input_length": 3.0, "output_length": 1, "user": "x"}'
    (tmp_path / "t").write_bytes(f"{LINE}\r\n\r\n{earlier}\r\n".encode(encoding))
    assert read_trace(tmp_path / "t") == [TraceRequest(1.5, 3, 1), TraceRequest(5, 600, 50, (0, 1))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n{{}}", "line 2: .*missing required field"),
        (LINE.replace("600", "-1"), "line 1: .*input_length"),
        (LINE.replace("600", "60"), "one for each 512"),
        ("", "is empty"),
    ],
)
def test_a_bad_trace_names_its_line(tmp_path, content, message):
    (tmp_path / "t").write_text(content)
    with pytest.raises(SetupError, match=message):
        read_trace(tmp_path / "t")


def test_the_command_prints_json_or_a_table_and_draws(tmp_path, capsys):
    lines = [json.dumps({**json.loads(LINE), "timestamp": 100 * n, "hash_ids": [n]}) for n in range(99)]
    (tmp_path / "t").write_text("\n".join([*lines, LINE.replace("600", "99999999")]))
    arguments = [str(tmp_path / "t"), "--workers", "2", "--router-mode", "kv", "--router-mode", "dynamo"]
    assert simulate([*arguments, "--json", "--capacity", "--plot", str(tmp_path / "p.png")]) == 0
    results = json.loads(capsys.readouterr().out)
    assert list(results) == ["kv", "dynamo"]
    assert results["kv"].keys() >= {"mean_ttft_ms", "p99_ttft_ms", "mean_itl_ms", "reuse", "good", "capacity"}
    assert (results["kv"]["good"], results["kv"]["refused"]) == (0.99, 1)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert simulate(arguments) == 0
    assert "99.0%" in capsys.readouterr().out
    with pytest.raises(SetupError, match="Cannot write a plot"):
        simulate([*arguments, "--plot", str(tmp_path / "p.xyz")])


def test_a_conversation_waits_for_a_place_beside_its_cache():
    def turn(session, number):
        blocks = [(session, n) for n in range(80 + number)]
        return TraceRequest(8000 * number + 330 * session, 512 * len(blocks), 300, tuple(map(hash, blocks)))

    trace = [turn(session, number) for number in range(10) for session in range(24)]
    assert study_mode(Study(trace, Topology(4, 750, 512, max_sequences=4), 1), "kv").summary["reuse"] > 0.8


def test_prefill_workers_are_tried_split_and_unsplit(tmp_path, capsys):
    request = {"input_length": 8192, "output_length": 400}
    lines = [{**request, "timestamp": 700 * n, "hash_ids": list(range(16 * n, 16 * n + 16))} for n in range(40)]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    assert simulate([str(tmp_path / "t"), "--workers", "2", "--prefill-workers", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["kv"]["split"], results["kv+always"]["split"]) == (0, 1)
    assert 0 < results["kv+auto"]["split"] < 1
    assert results["kv+always"]["reuse"] == 0


def test_the_widest_table_cuts_nothing_in_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    request = {"input_length": 8192, "output_length": 10}
    lines = [{**request, "timestamp": n, "hash_ids": list(range(16 * n, 16 * n + 16))} for n in range(40)]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, [*lines, {**lines[0], "input_length": 99999999}])))
    assert simulate([str(tmp_path / "t"), "--workers", "1:2", "--prefill-workers", "1", "--capacity"]) == 0
    table = capsys.readouterr().out
    assert "…" not in table
    assert all(word in table for word in ("kv+auto", "kv+always", "Worker-hours", "Refused", "Capacity"))

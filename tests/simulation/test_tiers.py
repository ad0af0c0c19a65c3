import json
from dataclasses import replace

import pytest

from commutator.cli.simulate import simulate
from commutator.protocol.tiers import DISK, HOST, PEER
from commutator.router.policies import LowestCost
from commutator.router.router import Router
from commutator.simulation.agents import agent_trace
from commutator.simulation.baselines import MODES
from commutator.simulation.cluster import Replay
from commutator.simulation.topology import Topology
from commutator.simulation.trace import TraceRequest

ONE = Topology(workers=1, blocks=48, block_size=512)
TOKENS = 20 * 512


def turn(at_s, session, output=1):
    return TraceRequest(1000 * at_s, TOKENS + 1, output, tuple(range(100 * session, 100 * session + 20)))


def replay(cluster, trace, mode="kv"):
    return Replay(cluster, Router(MODES[mode], cluster.block_size, 0)).run(trace, 1)


# The engine's own cache holds two sessions, so it has lost the first two by the end.
FIVE_SESSIONS = [turn(session, session) for session in range(5)]


@pytest.mark.parametrize(
    ("sizes", "source", "token_s"),
    [({"host_blocks": 100}, HOST, 5e-6), ({"host_blocks": 50, "disk_blocks": 100}, DISK, 10e-6)],
)
def test_an_evicted_prefix_is_loaded_and_loads_share_their_link(sizes, source, token_s):
    *_, first, second = replay(replace(ONE, **sizes), [*FIVE_SESSIONS, turn(9, 0), turn(9, 1)])
    for place, run in enumerate((first, second), 1):
        assert (run.loaded_tokens, run.cached_tokens, run.recomputed_tokens) == ({source: TOKENS}, TOKENS, 0)
        assert run.queued.new_tokens == 1
        # The last token takes one step.
        assert 0 < run.first_token_s - 9 - place * TOKENS * token_s < 0.035


@pytest.mark.parametrize("sizes", [{}, {"host_blocks": 50}, {"disk_blocks": 100, "disk_token_s": 5e-5}])
def test_a_prefix_that_no_tier_has_or_that_is_slow_to_load_is_computed_again(sizes):
    run = replay(replace(ONE, **sizes), [*FIVE_SESSIONS, turn(9, 0)])[-1]
    assert (run.loaded_tokens, run.recomputed_tokens, run.queued.new_tokens) == ({}, TOKENS, TOKENS + 1)


@pytest.mark.parametrize("mode", ["dynamo", "two-tier", "lmetric"])
def test_the_published_rules_follow_a_prefix_into_host_memory(mode):
    trace = [turn(number, number % 16) for number in range(32)]
    runs = replay(replace(ONE, workers=2, host_blocks=400), trace, mode)
    assert [run.cached_tokens for run in runs[16:]] == [TOKENS] * 16
    assert sum(run.loaded_tokens[HOST] for run in runs) > 10 * TOKENS
    assert not any(run.loaded_tokens[PEER] for run in runs)


@pytest.mark.parametrize(
    ("before", "after", "speedup", "host_blocks"), [(4, 8, 1.0, 5120), (8, 6, 1.0, 5120), (8, 6, 1.5, 0)]
)
def test_pulls_halve_what_is_computed_again_when_the_fleet_changes(before, after, speedup, host_blocks):
    trace = [request for request in agent_trace(1, speedup) if request.timestamp < 660_000]

    def recomputed(pulls):
        blocks = 640 if host_blocks else 2048
        cluster = Topology(before, blocks, 512, worker_start_s=0, host_blocks=host_blocks, pulls=pulls)
        fleet = Replay(cluster, Router(LowestCost, 512, 0))
        fleet.resize_at(600, after)
        return sum(run.recomputed_tokens for run in fleet.run(trace, 1) if run.arrived_s >= 600)

    assert max(20_000, 2 * recomputed(True)) < recomputed(False)


def test_the_command_shows_reuse_by_tier(tmp_path, capsys):
    lines = [
        {"timestamp": one.timestamp, "input_length": TOKENS + 1, "output_length": 1, "hash_ids": one.hash_ids}
        for one in (*FIVE_SESSIONS, turn(8, 2), turn(9, 0))
    ]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    flags = "--workers 1 --router-mode kv --kv-cache-block-size 512 --kv-cache-blocks 21 --no-pulls --json"
    assert simulate([str(tmp_path / "t"), *flags.split(), "--kv-host-blocks", "60", "--kv-disk-blocks", "100"]) == 0
    result = json.loads(capsys.readouterr().out)["kv"]
    shares = [result[key] for key in ("reuse", "host_reuse", "disk_reuse", "peer_reuse", "recomputed")]
    assert shares == pytest.approx([2 / 7, 1 / 7, 1 / 7, 0, 0], abs=0.001)

import pytest

from commutator.launch.workers.placement import place, visible_gpus
from commutator.protocol.errors import SetupError


def threads(workers, cores, environment=None):
    return [each.environment.get("OMP_NUM_THREADS") for each in place(workers, None, [], cores, environment or {})]


def test_cores_are_divided_unless_the_user_set_the_threads():
    assert threads(3, 8) == ["3", "3", "2"]
    assert threads(3, 2) == ["1", "1", "1"]
    assert threads(2, 8, {"OMP_NUM_THREADS": "8"}) == [None, None]


@pytest.mark.parametrize(
    ("workers", "each", "gpus", "expected"),
    [
        (2, None, "abcd", [("a", 1), ("b", 1)]),
        (3, None, "ab", [("a", 0.5), ("b", 1), ("a", 0.5)]),
        (2, 2, "abcd", [("a,b", 1), ("c,d", 1)]),
        (1, 0, "ab", [("", 1)]),
    ],
)
def test_gpus_are_dealt_out_and_a_shared_one_is_divided(workers, each, gpus, expected):
    placements = place(workers, each, list(gpus), 8, {})
    assert [(p.environment["CUDA_VISIBLE_DEVICES"], p.gpu_memory_share) for p in placements] == expected


def test_too_few_gpus_are_refused():
    with pytest.raises(SetupError, match="1 GPUs are visible"):
        place(1, 2, ["0"], 8, {})


@pytest.mark.parametrize(("value", "expected"), [("2, 5", ["2", "5"]), ("", []), ("-1", []), ("GPU-ab", ["GPU-ab"])])
def test_the_users_choice_of_gpus_is_kept(monkeypatch, value, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpus() == expected

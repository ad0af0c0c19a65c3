from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from commutator.protocol.messages import KvEvents
from commutator.router.index import PrefixIndex, Target

A = Target(1)
targets = st.builds(Target, st.integers(0, 2), st.integers(0, 1))
blocks = st.lists(st.integers(0, 5), max_size=5)


@given(st.lists(st.tuples(targets, st.sampled_from(["change", "change", "reset", "forget"]), blocks, blocks)), blocks)
def test_the_index_agrees_with_plain_sets(operations, query):
    index, caches, last = PrefixIndex(), {}, {}
    for number, (target, kind, stored, removed) in enumerate(operations):
        if kind == "forget":
            index.forget(target)
            caches.pop(target, None)
        elif kind == "reset" or target not in caches:
            last[target] = KvEvents(number, 0, reset=True, stored=stored)
            assert index.apply(target, last[target])
            caches[target] = set(stored)
        else:
            last[target] = KvEvents(last[target].epoch, last[target].sequence + 1, stored=stored, removed=removed)
            assert index.apply(target, last[target])
            caches[target] = (caches[target] - set(removed)) | set(stored)
        depths = {target: len(list(takewhile(cache.__contains__, query))) for target, cache in caches.items()}
        assert index.overlaps(query) == {target: depth for target, depth in depths.items() if depth}
        assert len(index) == len(set().union(*caches.values()))


def test_a_repeated_event_changes_nothing():
    index = PrefixIndex()
    stored = KvEvents(7, 1, stored=[10])
    for events in (KvEvents(7, 0, reset=True), stored, KvEvents(7, 2, removed=[10]), stored):
        assert index.apply(A, events)
    assert index.overlaps([10]) == {}


def test_a_gap_or_a_new_epoch_empties_the_target_until_a_reset():
    for broken in (KvEvents(7, 2), KvEvents(8, 1)):
        index = PrefixIndex()
        index.apply(A, KvEvents(7, 0, reset=True, stored=[10]))
        assert not index.apply(A, broken)
        assert index.overlaps([10]) == {}
        assert index.apply(A, KvEvents(7, 2, reset=True, stored=[10, 11]))
        assert index.overlaps([10, 11]) == {A: 2}


def test_a_large_cache_is_forgotten_at_once_and_swept_by_and_by():
    index, new = PrefixIndex(), Target(2)
    index.apply(A, KvEvents(1, 0, reset=True, stored=list(range(50_000))))
    index.forget(A)
    index.apply(new, KvEvents(1, 0, reset=True, stored=[1]))
    assert (index.overlaps([0]), index.overlaps([1, 2]), len(index) > 1) == ({}, {new: 1}, True)
    for sequence in range(1, 9):
        index.apply(new, KvEvents(1, sequence))
    assert (len(index), index.overlaps([1, 2])) == (1, {new: 1})


def test_an_engine_that_never_evicts_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr("commutator.router.index.MAX_BLOCKS_PER_TARGET", 10)
    index = PrefixIndex()
    for sequence in range(9):
        index.apply(A, KvEvents(1, sequence, reset=not sequence, stored=[3 * sequence + n for n in range(3)]))
    assert len(index) == 10

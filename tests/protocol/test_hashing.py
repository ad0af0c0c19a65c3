from array import array

from hypothesis import given
from hypothesis import strategies as st

from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import MediaSpan, pack_tokens

tokens = st.lists(st.integers(0, 3), max_size=40)


def hashes(ids, size=4, **options):
    return extend_block_hashes([], pack_tokens(ids), size, **options)


@given(tokens, tokens, st.integers(1, 6))
def test_two_hashes_are_equal_exactly_when_their_prefixes_are(first, second, size):
    assert len(hashes(first, size)) == len(first) // size
    for index, (one, other) in enumerate(zip(hashes(first, size), hashes(second, size), strict=False)):
        end = (index + 1) * size
        assert (one == other) == (first[:end] == second[:end])


@given(tokens)
def test_hashing_as_tokens_arrive_equals_hashing_at_once(ids):
    options = {"salt": "s", "media": [MediaSpan(5, 6, b"digest")]}
    grown = []
    for length in range(len(ids) + 1):
        extend_block_hashes(grown, array("I", ids[:length]), 4, **options)
    assert grown == hashes(ids, **options)


def test_a_salt_changes_every_hash():
    assert not set(hashes(range(16), salt="a")) & set(hashes(range(16), salt="b"))


def test_media_changes_the_hashes_from_its_first_block_on():
    cat, dog = (hashes(range(16), media=[MediaSpan(7, 2, digest)]) for digest in (b"cat", b"dog"))
    assert [one == other for one, other in zip(cat, dog, strict=True)] == [True, False, False, False]

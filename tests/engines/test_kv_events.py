import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commutator.engines.common.kv_events import KvTranslator
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import pack_tokens
from tests.support.engines import request_for

SIZE = 4
TOKENS = list(range(100, 116))


def ours(tokens, salt=""):
    return set(extend_block_hashes([], pack_tokens(tokens), SIZE, salt))


def stored(names, parent, tokens, **more):
    fields = {"block_hashes": names, "parent_block_hash": parent, "token_ids": tokens, "block_size": SIZE}
    return {"type": "BlockStored", **fields, "lora_id": None, "medium": "GPU", **more}


def removed(names, medium="GPU", **more):
    return {"type": "BlockRemoved", "block_hashes": names, "medium": medium, **more}


class Cache:
    def __init__(self):
        self.held = set()
        self.sequence = 0
        self.translator = KvTranslator(self, 0, SIZE)

    def update(self, stored, removed, rank):
        assert self.held.isdisjoint(stored)
        assert self.held.issuperset(removed)
        self.held = self.held - set(removed) | set(stored)

    def clear(self, rank):
        self.held = set()

    def send(self, *events, batch=None):
        self.sequence += 1
        payload = msgspec.msgpack.encode([1.0, events, 0, "new"] if batch is None else batch)
        self.translator.receive([b"", self.sequence.to_bytes(8, "big"), payload])
        return self.held


@pytest.mark.parametrize("form", [dict, lambda event: list(event.values())], ids=["map", "array"])
@pytest.mark.parametrize("extra", [{}, {"a": 1, "b": [None], "c": {"d": b""}}], ids=["stock", "with a plugin"])
@pytest.mark.parametrize("names", [[1, 2, 3, 4], [-5, 1 << 63, 7, 8], [b"a", b"b", b"c", b"d"]])
def test_every_form_gives_our_hashes(form, extra, names):
    cache = Cache()
    cache.send(form(stored(names[:1], None, TOKENS[:4], **extra)))
    assert cache.send(form(stored(names[1:], names[0], TOKENS[4:], **extra))) == ours(TOKENS)
    assert cache.send(form(removed(names[2:], **extra))) == ours(TOKENS[:8])
    assert cache.send(form({"type": "AllBlocksCleared", **extra})) == set()


def test_a_batch_may_be_a_map():
    assert Cache().send(batch={"ts": 1.0, "events": [stored([1], None, TOKENS[:4])], "new": 1}) == ours(TOKENS[:4])


@pytest.mark.parametrize("salt", [{"cache_salt": "s"}, {"extra_keys": [["s"], None]}])
def test_salts_enter_the_hashes(salt):
    assert Cache().send(stored([1, 2], None, TOKENS[:8], **salt)) == ours(TOKENS[:8], "s")


def test_a_block_is_held_while_any_memory_has_it():
    cache = Cache()
    cache.send(stored([1], None, TOKENS[:4]), stored([1], None, [], medium="CPU"))
    assert cache.send(removed([1])) == ours(TOKENS[:4])
    assert cache.send(removed([1], "CPU")) == set()


def test_blocks_that_no_request_of_ours_could_use_are_left_out():
    adapter, part, orphan = (
        stored([1], None, TOKENS[:4], lora_name="x"),
        stored([2], None, [1]),
        stored([3], 9, [1] * 4),
    )
    assert Cache().send(adapter, part, orphan) == set()


def test_a_gap_forgets_the_cache_and_later_requests_teach_it_again():
    cache = Cache()
    cache.send(stored([1, 2], None, TOKENS[:8]))
    cache.sequence += 1
    assert cache.send() == set()
    cache.translator.expect(request_for(TOKENS, 1, salt="s"))
    assert cache.send(stored([3, 4], 2, TOKENS[8:])) == ours(TOKENS, "s")
    assert cache.send(removed([4, 3])) == set()


JUNK = st.recursive(
    st.none() | st.integers(-5, 1 << 63) | st.binary(max_size=3) | st.sampled_from(["BlockStored", "BlockRemoved"]),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(list(stored([], 0, []))), inner),
)


@given(JUNK, st.lists(st.binary(max_size=9), max_size=4))
def test_a_bad_message_costs_only_itself(junk, frames):
    cache = Cache()
    cache.translator.receive(frames)
    cache.send(batch=[junk, junk])
    assert cache.send(junk, stored([b"good"], None, TOKENS[:4])) >= ours(TOKENS[:4])

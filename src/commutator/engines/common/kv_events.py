"""Translates vLLM's and SGLang's KV events into our block hashes. Their own hashes serve only as names."""

import logging
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from commutator.protocol.engine import KvSink
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import TOKEN_BYTES, TokenRequest, pack_tokens, unpack_tokens

log = logging.getLogger(__name__)

_RECENT_REQUESTS = 64
_REMEMBERED_UNKNOWNS = 1024
_REMEMBERED_MEDIA_BLOCKS = 1 << 16


class _Removed(Struct, kw_only=True):
    block_hashes: list[int | bytes]
    medium: str | None = None
    group_idx: int | None = None


class _Stored(_Removed, kw_only=True):
    parent_block_hash: int | bytes | None = None
    token_ids: list[Any]
    lora_id: Any = None
    lora_name: Any = None
    # SGLang names the salt. vLLM lists it among the first block's extra keys.
    cache_salt: str | None = None
    extra_keys: Any = None


# Some releases send arrays, with the fields in this order. Later fields differ between engines and plugins.
_POSITIONS = {
    "BlockStored": ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    "BlockRemoved": ("block_hashes", "medium"),
}


@dataclass(slots=True)
class _StoredBlock:
    # The last hash is the block's own. Before it come ancestors that we never saw stored, which last as long.
    hashes: list[int]
    # A block can be in several memories and groups of layers at once.
    places: set[tuple[str | None, int | None]]


class KvTranslator:
    """Translates the events of one rank. No message makes it raise."""

    def __init__(self, kv: KvSink, rank: int, block_size: int) -> None:
        self._kv = kv
        self._rank = rank
        self.block_size = block_size
        self._blocks: dict[int | bytes, _StoredBlock] = {}
        self._holds: Counter[int] = Counter()
        # This says whether each hash that the batch touched was held before the batch.
        self._before: dict[int, bool] = {}
        self._next_sequence: int | None = None
        self._recent: deque[TokenRequest] = deque(maxlen=_RECENT_REQUESTS)
        # The prefix of these blocks could not be found, so their children need not search again.
        self._unknown: deque[int | bytes] = deque(maxlen=_REMEMBERED_UNKNOWNS)
        self._complained = False
        # Events show a block's media only as a digest. This maps its tokens' hash and that digest to our hash.
        self._media_blocks: OrderedDict[tuple[int, bytes], int] = OrderedDict()

    def expect(self, request: TokenRequest, media_digests: Mapping[int, bytes] | None = None) -> None:
        """Call with each request sent to this rank, and the engine's digest for each block of it that has media."""
        self._recent.appendleft(request)
        if media_digests:
            hashes = extend_block_hashes([], request.prompt, self.block_size, request.salt, request.media)
            shown = _as_shown(request)
            for block in media_digests.keys() & range(len(hashes)):
                plain = self._hash(shown, block, request.salt, hashes[block - 1] if block else None)
                self._media_blocks[plain, media_digests[block]] = hashes[block]
                self._media_blocks.move_to_end((plain, media_digests[block]))
            while len(self._media_blocks) > _REMEMBERED_MEDIA_BLOCKS:
                self._media_blocks.popitem(last=False)

    def _hash(self, tokens: bytes, block: int, salt: str, parent: int | None) -> int:
        size = self.block_size * TOKEN_BYTES
        return extend_block_hashes([], tokens[block * size : (block + 1) * size], self.block_size, salt, parent=parent)[
            0
        ]

    def receive(self, frames: list[bytes]) -> None:
        """A message is a topic, a sequence number and a batch."""
        try:
            self._count(int.from_bytes(frames[1], "big"))
            batch = msgspec.msgpack.decode(frames[2])
            events = list(batch["events"] if isinstance(batch, dict) else batch[1])
        except Exception as error:
            self._complain(error)
            return
        self.apply(events)

    def apply(self, events: list[Any]) -> None:
        for event in events:
            try:
                self._apply(event)
            except Exception as error:
                self._complain(error)
        before, self._before = self._before, {}
        stored = [block for block, held in before.items() if not held and block in self._holds]
        removed = [block for block, held in before.items() if held and block not in self._holds]
        if stored or removed:
            self._kv.update(stored, removed, self._rank)

    def _count(self, sequence: int) -> None:
        if self._next_sequence not in (None, sequence):
            log.warning("KV events of the engine were lost, or it restarted. Its cache is learned anew.")
            self._clear()
        self._next_sequence = sequence + 1

    def _apply(self, event: Any) -> None:
        if isinstance(event, list):
            event = dict(zip(("type", *_POSITIONS.get(event[0], ())), event, strict=False))
        match event["type"]:
            case "BlockStored":
                self._store(msgspec.convert(event, _Stored))
            case "BlockRemoved":
                self._remove(msgspec.convert(event, _Removed))
            case "AllBlocksCleared":
                self._clear()

    def _store(self, event: _Stored) -> None:
        if event.lora_id or event.lora_name:
            return
        place = (event.medium, event.group_idx)
        for name, hashes in zip(event.block_hashes, self._translate(event), strict=False):
            if name not in self._blocks:
                self._blocks[name] = _StoredBlock(hashes, set())
                self._hold(hashes, 1)
        for name in event.block_hashes:
            if block := self._blocks.get(name):
                block.places.add(place)

    def _translate(self, event: _Stored) -> list[list[int]]:
        """Returns nothing for a part of a block, or for a sliding window's blocks with gaps between them."""
        if not event.block_hashes or len(event.token_ids) != len(event.block_hashes) * self.block_size:
            return []
        # With speculative decoding, SGLang keys its cache by each token and the next.
        tokens = pack_tokens(token[0] if isinstance(token, list) else token for token in event.token_ids)
        unseen: list[int] = []
        parent = None
        if event.parent_block_hash in self._blocks:
            parent = self._blocks[event.parent_block_hash].hashes[-1]
        elif event.parent_block_hash is not None:
            if event.parent_block_hash in self._unknown or not (unseen := self._ancestors_of(tokens)):
                self._unknown.append(event.block_hashes[-1])
                return []
            parent = unseen[-1]
        first, *others = self._hashes_of(event, tokens, parent)
        return [[*unseen, first], *([block] for block in others)]

    def _hashes_of(self, event: _Stored, tokens: bytes, parent: int | None) -> list[int]:
        salt = _salt_of(event)
        if not (self._media_blocks and event.extra_keys):
            return extend_block_hashes([], tokens, self.block_size, salt, parent=parent)
        hashes = []
        for block, keys in zip(range(len(event.block_hashes)), event.extra_keys, strict=True):
            parent = self._hash(tokens, block, salt, parent)
            digest = next((key for key in keys or () if isinstance(key, bytes)), b"")
            hashes.append(parent := self._media_blocks.get((parent, digest), parent))
        return hashes

    def _ancestors_of(self, tokens: bytes) -> list[int]:
        """An engine announces a block once. One that was cached before we listened is found in a request of ours."""
        block_bytes = self.block_size * TOKEN_BYTES
        found = set()
        for request in self._recent:
            shown = _as_shown(request)
            start = shown.find(tokens, block_bytes)
            while start > 0 and start % block_bytes:
                start = shown.find(tokens, start + block_bytes - start % block_bytes)
            if start > 0:
                found.add((request.prompt[:start], request.salt, request.media))
        if len(found) != 1:
            return []
        prefix, salt, media = found.pop()
        return extend_block_hashes([], prefix, self.block_size, salt, media)

    def _remove(self, event: _Removed) -> None:
        for name in event.block_hashes:
            if block := self._blocks.get(name):
                block.places.discard((event.medium, event.group_idx))
                if not block.places or event.medium is None:
                    self._hold(self._blocks.pop(name).hashes, -1)

    def _clear(self) -> None:
        self._blocks.clear()
        self._holds.clear()
        self._before.clear()
        self._kv.clear(self._rank)

    def _hold(self, hashes: list[int], change: int) -> None:
        for block in hashes:
            self._before.setdefault(block, block in self._holds)
            self._holds[block] += change
            if not self._holds[block]:
                del self._holds[block]

    def _complain(self, error: Exception) -> None:
        if not self._complained:
            self._complained = True
            log.warning("Skipping KV events that cannot be read, which makes routing less exact: %r", error)


def _as_shown(request: TokenRequest) -> bytes:
    """vLLM's events have token 0 wherever it was given an embedding."""
    if not request.media:
        return request.prompt
    tokens = unpack_tokens(request.prompt)
    for span in request.media:
        placeholder, within = tokens[span.offset], slice(span.offset, span.offset + span.length)
        tokens[within] = array("I", (0 if token == placeholder else token for token in tokens[within]))
    return tokens.tobytes()


def _salt_of(event: _Stored) -> str:
    if event.extra_keys and event.extra_keys[0]:
        return next((key for key in event.extra_keys[0] if isinstance(key, str)), "")
    return event.cache_salt or ""

"""Turns text into packed token ids."""

import ctypes
import logging
import threading
from collections.abc import Callable

import fastokens
import tokenizers

from commutator.model.text.detokenizer import Vocabulary
from commutator.model.text.tokenizer_cache import TokenizerCache, safe_markers
from commutator.protocol.messages import TOKEN_BYTES, pack_tokens
from commutator.protocol.pieces import slices

log = logging.getLogger(__name__)

# Tokenizers tend to differ on such text: runs of spaces and digits, case, combining marks, other scripts.
PROBES = (
    "Hello, world! It's 2024; we'LL see.",
    "  leading and trailing  ",
    "def f(x):\r\n\treturn  x**2   # 1234567  89\n\n\n",
    "\u00e9 e\u0301 \ufb01 \u00b2 \u00a0\u3000 \ud55c\uae00 \u4e2d\u6587 \U0001f642\U0001f44d\U0001f3fd \x00",
    "",
)
_PAIRS_AT_ONCE = 16


class Tokenizer:
    def __init__(self, definition: str, template: str = "") -> None:
        self._reference = tokenizers.Tokenizer.from_str(definition)
        self._reference.no_truncation()
        self._reference.no_padding()
        self.vocabulary = Vocabulary(self._reference)
        self._definition = definition
        self._for_pairs: tokenizers.Tokenizer | None = None
        self._pairs_lock = threading.Lock()
        self._encode: Callable[[str, bool], bytes] = self._encode_by_reference
        markers = safe_markers(list(self._reference.get_added_tokens_decoder().values()), template)
        self._turns = TokenizerCache(markers, lambda text: self._encode(text, False))

    def speed_up(self) -> bool:
        """Switches to fastokens if it can. That takes a while to load, so it may run on a thread, beside `encode`."""
        definition, self._definition = self._definition, ""
        self._encode = self._fast_encoder(definition) or self._encode
        _return_free_memory()
        return self.is_fast

    @property
    def is_fast(self) -> bool:
        return self._encode != self._encode_by_reference

    def encode(self, text: str, *, add_special_tokens: bool, salt: str = "") -> bytes:
        return self._encode(text, True) if add_special_tokens else self._turns.encode(text, salt)

    def count(self, text: str) -> int:
        return len(self._encode(text, False)) // TOKEN_BYTES

    @property
    def shortest_pair(self) -> int:
        """Counts a pair's special tokens, and one token of each text."""
        return int(self._reference.num_special_tokens_to_add(True)) + 2

    def prepare_pairs(self) -> tokenizers.Tokenizer:
        """Truncation is a setting of the whole tokenizer, so pairs get a copy. Making it holds the GIL for a while."""
        if self._for_pairs is None:
            self._for_pairs = tokenizers.Tokenizer.from_str(self._reference.to_str())
        return self._for_pairs

    def encode_pairs(self, first: str, seconds: list[str], max_tokens: int) -> list[tuple[bytes, int]]:
        """Returns each pair's ids, and where its second token type starts. The longer text is cut to make it fit."""
        with self._pairs_lock:
            tokenizer = self.prepare_pairs()
            tokenizer.enable_truncation(max_tokens)
            # The texts of one batch are copied, and its encodings freed, with the GIL held.
            return [
                (pack_tokens(one.ids), one.type_ids.index(1) if 1 in one.type_ids else 0)
                for some in slices(seconds, _PAIRS_AT_ONCE)
                for one in tokenizer.encode_batch_fast([(first, second) for second in some])
            ]

    def _encode_by_reference(self, text: str, add_special_tokens: bool) -> bytes:
        # The batch form releases the GIL, and skips the offsets.
        (encoding,) = self._reference.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return pack_tokens(encoding.ids)

    def _fast_encoder(self, definition: str) -> Callable[[str, bool], bytes] | None:
        """fastokens is several times faster. Use it if it loads this tokenizer and gives the same ids."""
        added = [token.content for token in self._reference.get_added_tokens_decoder().values()]
        probes = [*PROBES, "".join(f"a {token} b{token}\n" for token in added[:256])]
        try:
            fast = fastokens.Tokenizer.from_json_str(definition)
            fast.no_truncation()
            fast.no_padding()

            def encode(text: str, add_special_tokens: bool) -> bytes:
                packed: bytes = fast.encode_batch_flat([text], add_special_tokens)[0]
                return packed

            if all(
                encode(text, add) == self._encode_by_reference(text, add) for text in probes for add in (True, False)
            ):
                return encode
        except ValueError as error:
            log.debug("fastokens cannot run this tokenizer: %s", error)
        return None


def _return_free_memory() -> None:
    """glibc would keep the tens of megabytes that parsing took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

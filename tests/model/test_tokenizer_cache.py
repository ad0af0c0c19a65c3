from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from commutator.model.text import tokenizer_cache
from commutator.model.text.tokenizer_cache import TokenizerCache, safe_markers
from commutator.protocol.messages import pack_tokens

PIECES = ["<|im_start|>", "<|im_end|>", "<|im", "<s>", "x<s>", "[L]", "[R]", " ", "  ", "\n", "a", "ab", "12", "é"]


@pytest.fixture(scope="module", params=["byte-level", "metaspace"])
def reference(request, chat_gpt2):
    if request.param == "byte-level":
        return Tokenizer.from_file(str(Path(chat_gpt2.folder) / "tokenizer.json"))
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("?", "▁", "▁a", "a", "b", "x")], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    stripping = [AddedToken("[L]", lstrip=True, normalized=False), AddedToken("[R]", rstrip=True, normalized=False)]
    tokenizer.add_special_tokens(["<|im_start|>", "<s>", "x<s>", *stripping])
    return tokenizer


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), max_size=4))
def test_cutting_never_changes_the_ids(reference, turns):
    def encode(text):
        return pack_tokens(reference.encode(text, add_special_tokens=False).ids)

    markers = safe_markers(list(reference.get_added_tokens_decoder().values()), "".join(PIECES))
    assert "<|im_start|>" in markers
    cache = TokenizerCache(markers, encode)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer_cache, "_SHORTEST", 3)
        for count in range(len(turns) + 1):
            assert cache.encode("".join(turns[:count]), "") == encode("".join(turns[:count]))


def test_the_next_turn_pays_only_for_what_is_new_within_a_salt_and_a_bound(monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "MAX_BYTES", 100_000)
    seen = []
    cache = TokenizerCache(["<m>"], lambda text: seen.append(text) or text.encode())
    history = "".join(f"<m>{number}" + "x" * 2000 for number in range(5))
    for text, salt, cost in (
        (history, "", len(history)),
        (history + "<m>new", "", 6),
        (history, "other", len(history)),
    ):
        seen.clear()
        assert cache.encode(text, salt) == text.encode()
        assert len("".join(seen)) == cost
    for number in range(200):
        cache.encode(history, str(number))
    assert sum(map(len, cache._ids.values())) < 100_000

"""Rebuilds a tokenizer from a GGUF's vocabulary. A GGUF names its way of splitting text, and does not spell it out."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4

_SPACE = "\u2581"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, marks: str = "") -> str:
    return rf"{_SUFFIX}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, suffix: str) -> str:
    cased = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{cased}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# Each value of `tokenizer.ggml.pre` stands for patterns that split the text, one after the other.
_SPLITS = {
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling": [_GPT2],
    "smollm starcoder refact command-r codeshell exaone": [r"\p{N}", _GPT2],
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 dbrx smaug-bpe glm4 glm5": [_words(r"\p{N}{1,3}")],
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan": [_words(r"\p{N}")],
    "qwen35": [_words(r"\p{N}", r"\p{M}")],
    "tekken pixtral": [_cased_words(r"\p{N}", "")],
    "gpt-4o llama4": [_cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?")],
    "deepseek-v3 hunyuan-dense": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    ],
}
# These take a word that is in the vocabulary whole, and start with a BOS unless the file says otherwise.
_LLAMA3_LIKE = ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral")


def build_tokenizer(vocabulary: dict[str, Any]) -> Tokenizer | None:
    """`vocabulary` holds the keys under `tokenizer.ggml`. Returns None for a kind that is not known here."""
    tokens: list[str] = vocabulary["tokens"]
    kinds: list[int] = vocabulary.get("token_type") or [NORMAL] * len(tokens)
    ids = {token: index for index, token in enumerate(tokens)}
    model, split = vocabulary.get("model"), vocabulary.get("pre")
    patterns = next((patterns for names, patterns in _SPLITS.items() if split in names.split()), None)
    if len(ids) < len(tokens):
        return None
    if model == "gpt2" and patterns:
        whole_words = split in (*_LLAMA3_LIKE, "glm4", "glm5")
        tokenizer = Tokenizer(models.BPE(ids, _listed_merges(vocabulary), ignore_merges=whole_words))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.decoder = decoders.ByteLevel()
    elif model == "llama" and vocabulary.get("scores"):
        tokenizer = _with_marked_spaces(ids, _scored_merges(ids, vocabulary["scores"]))
        if vocabulary.get("add_space_prefix", True):
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(" "), normalizers.Replace(" ", _SPACE)])
    elif model == "gemma4":
        tokenizer = _with_marked_spaces(ids, _listed_merges(vocabulary))
    else:
        return None
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=False)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    bos = vocabulary.get("bos_token_id", -1)
    if vocabulary.get("add_bos_token", model != "gpt2" or split in _LLAMA3_LIKE) and 0 <= bos < len(tokens):
        start = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[start])
    return tokenizer


def _with_marked_spaces(ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _listed_merges(vocabulary: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = ((merge, merge.index(" ", 1)) for merge in vocabulary.get("merges", ()))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in pairs]


def _scored_merges(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]

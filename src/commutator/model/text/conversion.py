"""Asks transformers what a folder's tokenizer is. It rebuilds many from their class, whatever tokenizer.json says.

That runs in a process of its own, so that a frontend never imports transformers, torch or a model's code.
"""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from commutator.model.card import TOKENIZER_FILE, VOCABULARY_FILE, digest_of
from commutator.model.disk_cache import cached_folder
from commutator.model.text.detokenizer import VocabularyTable, bytes_of_partial_token
from commutator.protocol.errors import SetupError

SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_SOURCES = re.compile(r".*(token|vocab|merges|\.model$|\.py$).*")
_TIMEOUT_S = 600


def converted(folder: Path, model_type: object, trust_remote_code: bool) -> Path:
    """Returns a folder with the special tokens, and tokenizer.json or the vocabulary of a tokenizer that is code."""
    sources = sorted(path for path in folder.iterdir() if _SOURCES.fullmatch(path.name) and path.is_file())
    contents = [(path.name, digest_of(path.read_bytes())) for path in sources]

    def convert(destination: Path) -> None:
        command = [sys.executable, "-P", "-m", __name__, str(folder), str(destination), str(trust_remote_code)]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise SetupError(f"transformers did not load the tokenizer in {folder} within {_TIMEOUT_S} s.") from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SetupError(f"transformers cannot load the tokenizer in {folder}: {cause}")

    return cached_folder(repr(["tokenizer", version("transformers"), model_type, trust_remote_code, contents]), convert)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _vocabulary(tokenizer: Any) -> VocabularyTable:
    def decode(token_ids: list[int]) -> str:
        return str(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    added = {token_id: str(token) for token_id, token in tokenizer.added_tokens_decoder.items()}
    special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    # Each token is decoded after another, because decoders drop the leading space of the first one.
    lead = tokenizer.encode("a", add_special_tokens=False)
    lead_text = decode(lead)
    pieces = []
    for token_id in range(max(len(tokenizer), max(added, default=0) + 1)):
        try:
            text = added.get(token_id) or decode([*lead, token_id]).removeprefix(lead_text)
            whole = text and "\ufffd" not in text
            pieces.append(text.encode() if whole else bytes_of_partial_token(tokenizer.convert_ids_to_tokens(token_id)))
        except (LookupError, ValueError):
            pieces.append(b"")
    return VocabularyTable(pieces, sorted(special | set(tokenizer.all_special_ids)))


def _main(folder: Path, destination: Path, trust_remote_code: bool) -> None:
    if not trust_remote_code:
        # Hiding torch saves seconds, and transformers' own tokenizers do not need it.
        sys.modules["torch"] = None  # type: ignore[assignment]
    tokenizer = load_tokenizer(folder, trust_remote_code)
    if hasattr(tokenizer, "backend_tokenizer") and type(tokenizer).__module__.startswith("transformers."):
        # The first call applies settings such as `split_special_tokens`.
        tokenizer.encode("a")
        (destination / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    else:
        (destination / VOCABULARY_FILE).write_bytes(msgspec.msgpack.encode(_vocabulary(tokenizer)))
    (destination / SPECIAL_TOKENS_FILE).write_text(json.dumps(tokenizer.special_tokens_map, default=str))


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "True")
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    # Tearing transformers down takes a second.
    os._exit(0)

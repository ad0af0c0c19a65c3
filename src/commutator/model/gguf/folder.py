"""Writes the small files of a model's folder from a GGUF's metadata alone, so that all else reads it as any model."""

import json
from contextlib import suppress
from pathlib import Path

from commutator.model.card import TOKENIZER_FILE
from commutator.model.disk_cache import cached_folder
from commutator.model.gguf.config import NoConfig, model_config
from commutator.model.gguf.file import Header, read_header
from commutator.model.gguf.tokenizer import CONTROL, build_tokenizer
from commutator.protocol.errors import SetupError

# Many files name only one end token. llama.cpp also ends an answer on control tokens such as these.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<|call|>")


def folder_for_gguf(path: str) -> str:
    """The folder is kept in the user's cache, because a large vocabulary takes seconds to read."""

    def write(folder: Path) -> None:
        for name, content in _small_files(read_header(Path(path)), path).items():
            (folder / name).write_text(content, encoding="utf-8")

    try:
        status = Path(path).stat()
        return str(cached_folder(f"gguf {path} {status.st_size} {status.st_mtime_ns}", write))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error}.") from error


def _small_files(header: Header, path: str) -> dict[str, str]:
    metadata = header.metadata
    vocabulary = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata.items()}
    tokens, kinds = vocabulary.get("tokens"), vocabulary.get("token_type")
    if not tokens:
        raise SetupError(f"{path} holds no vocabulary. Pass the model itself, or the first of its parts.")
    ids = {
        name: token
        for name in ("bos", "eos", "eot", "eom", "unknown", "padding")
        if 0 <= (token := vocabulary.get(f"{name}_token_id", -1)) < len(tokens)
    }
    endings = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    endings |= {token for token, kind in enumerate(kinds or ()) if kind == CONTROL and tokens[token] in _ENDINGS}
    config = {
        "vocab_size": len(tokens),
        "max_position_embeddings": metadata.get(f"{header.architecture}.context_length"),
        "eos_token_id": sorted(endings),
        # transformers' own defaults for these may lie outside the vocabulary.
        "bos_token_id": ids.get("bos"),
        "pad_token_id": ids.get("padding"),
    }
    # Other engines run architectures that are not known here, and need no more than the above.
    with suppress(NoConfig):
        config |= model_config(header)
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special = {names[name]: tokens[token] for name, token in ids.items() if name in names}
    tokenizer_config = special | {"tokenizer_class": "PreTrainedTokenizerFast"}
    tokenizer_config["chat_template"] = [
        {"name": "default", "template": metadata.get("tokenizer.chat_template")},
        {"name": "tool_use", "template": metadata.get("tokenizer.chat_template.tool_use")},
    ]
    files = {"config.json": json.dumps(config), "tokenizer_config.json": json.dumps(tokenizer_config)}
    if tokenizer := build_tokenizer(vocabulary):
        # Otherwise transformers would be asked to add them, and it rebuilds the tokenizers of some model types.
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens(sorted(set(special.values()) - added))
        files[TOKENIZER_FILE] = tokenizer.to_str()
    return files

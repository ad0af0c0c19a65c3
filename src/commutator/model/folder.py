"""Reads what a card needs from a model's folder."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from commutator.model.card import TEMPLATE_FILE, TOKENIZER_FILE, TokenSpec, digest_of
from commutator.model.template import ChatTemplate
from commutator.protocol.errors import SetupError, missing_extra

_OTHER_TOKENIZER_FILES = ("vocab.json", "tokenizer.model", "spiece.model")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "max_seq_len", "seq_length")
# transformers writes 1e30 for a tokenizer with no known limit.
_LARGEST_REAL_CONTEXT = 1 << 30


class ModelFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.config = self._json("config.json")
        self._tokenizer_config = self._json("tokenizer_config.json")
        self._text_config: dict[str, Any] = self.config | (self.config.get("text_config") or {})

    def check(self) -> None:
        """Raise now what would otherwise be raised after the weights have loaded."""
        self._eos_token_ids()
        if self._template is not None:
            ChatTemplate(self._template, {})

    def token_spec(self, context_length: int, block_size: int) -> TokenSpec:
        files = {name: digest_of(content) for name, content in self.files.items()}
        return TokenSpec(
            context_length, block_size, self.vocab_size, self._eos_token_ids(), self._special_tokens(), files
        )

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files to publish, in one form whatever form the folder has."""
        files = {TOKENIZER_FILE: self._tokenizer_json.encode()}
        if self._template is not None:
            files[TEMPLATE_FILE] = self._template.encode()
        return files

    @property
    def has_tokenizer(self) -> bool:
        return any((self.path / name).exists() for name in (TOKENIZER_FILE, *_OTHER_TOKENIZER_FILES))

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        text = self._tokenizer_json
        try:
            tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:
            raise SetupError(f"{self.path / TOKENIZER_FILE} is damaged: {error}. Download it again.") from error
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return int(self._text_config.get("vocab_size") or self.tokenizer.get_vocab_size())

    def context_length(self, requested: int | None) -> int:
        limit = self._context_limit()
        if requested is None:
            if limit is None:
                raise SetupError(f"{self.path / 'config.json'} gives no context length. Pass --context-length.")
            return limit
        if limit is not None and requested > limit:
            raise SetupError(f"--context-length {requested} is more than this model's {limit}. Pass {limit} or less.")
        return requested

    def _context_limit(self) -> int | None:
        config = self._text_config
        found = [config.get(key) for key in _CONTEXT_KEYS] + [self._tokenizer_config.get("model_max_length")]
        limit = next((value for value in found if isinstance(value, int) and 0 < value < _LARGEST_REAL_CONTEXT), None)
        rope = self.rope
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            # YaRN is switched on by adding it to a config whose own limit stays the original one.
            return max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        return limit

    @property
    def rope(self) -> dict[str, Any]:
        """The rotary embedding's settings, under the newer names."""
        rope = self._text_config.get("rope_scaling") or self._text_config.get("rope_parameters") or {}
        return {"rope_type": rope.get("type"), **rope}

    def _eos_token_ids(self) -> tuple[int, ...]:
        """Chat models often name their end of turn in only one of these places."""
        ids = {self.tokenizer.token_to_id(self._special_tokens().get("eos_token", ""))}
        for config in (self.config, self._text_config, self._json("generation_config.json")):
            value = config.get("eos_token_id")
            ids.update(value if isinstance(value, list) else [value])
        return tuple(sorted(token for token in ids if isinstance(token, int) and 0 <= token < self.vocab_size))

    def _special_tokens(self) -> dict[str, str]:
        tokens = {}
        for config in (self._json("special_tokens_map.json"), self._tokenizer_config):
            for name, value in config.items():
                content = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(content, str):
                    tokens[name] = content
        return tokens

    @cached_property
    def _template(self) -> str | None:
        template = (
            self._text(TEMPLATE_FILE)
            or self._tokenizer_config.get("chat_template")
            or self._json("chat_template.json").get("chat_template")
        )
        if isinstance(template, list):
            template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
        return template if isinstance(template, str) else None

    @cached_property
    def _tokenizer_json(self) -> str:
        if (text := self._text(TOKENIZER_FILE)) is not None:
            return text
        if not self.has_tokenizer:
            raise SetupError(
                f"{self.path} has no tokenizer: looked for {TOKENIZER_FILE}, vocab.json with merges.txt, "
                "tokenizer.model and spiece.model. Copy one from the model's repository."
            )
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise missing_extra(f"A model with no {TOKENIZER_FILE}", "torch") from error
        try:
            converted: Any = AutoTokenizer.from_pretrained(self.path, trust_remote_code=False)
            return str(converted.backend_tokenizer.to_str())
        except Exception as error:
            raise SetupError(f"Cannot convert the tokenizer in {self.path}: {error}") from error

    def _text(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except UnicodeError as error:
            raise SetupError(f"{self.path / name} is not UTF-8. Save it as UTF-8.") from error
        except OSError as error:
            raise SetupError(f"Cannot read {self.path / name}: {error.strerror}.") from error

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise SetupError(f"{self.path / name} is not valid JSON: {error}. Mend it or download it again.") from error
        if not isinstance(value, dict):
            raise SetupError(f"{self.path / name} must hold a JSON object. Mend it or download it again.")
        return value

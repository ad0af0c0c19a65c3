"""What a frontend must know about a model, and about a worker that serves it."""

import hashlib
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from commutator.protocol.messages import MediaKind, Role, Sampling

CARD_VERSION = 1
TOKENIZER_FILE = "tokenizer.json"
# In its place when the tokenizer is Python code, which only workers run.
VOCABULARY_FILE = "vocabulary.msgpack"
TEMPLATE_FILE = "chat_template.jinja"
TOOLS_TEMPLATE_FILE = "tool_use.jinja"

Positive = Annotated[int, Meta(ge=1)]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class MediaSpec(Struct, frozen=True):
    kind: MediaKind
    # The token that a template prints for a file, and that stands for each row of its embeddings.
    placeholder: int
    # Names the weights that an encoder must have.
    encoder: str


class TokenSpec(Struct, frozen=True):
    """How to turn text into what a token engine takes."""

    context_length: Positive
    block_size: Positive
    vocab_size: Positive
    eos_token_ids: tuple[int, ...]
    # Template variables, such as `bos_token`.
    special_tokens: dict[str, str]
    # Name to digest. The content is a blob in discovery, and never touches the frontend's disk.
    files: dict[Annotated[str, Meta(pattern=r"\A\w[\w.-]*\Z")], Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]]
    # For the options that a request leaves out.
    sampling: Sampling = Sampling()
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    media: MediaSpec | None = None


class ModelCard(Struct, frozen=True):
    version: int
    name: str
    # None for a text engine.
    tokens: TokenSpec | None = None
    # Plain text, so that a task which a later version adds does not make the card unreadable.
    tasks: tuple[str, ...] = ("chat", "completions")


class WorkerDetails(Struct, frozen=True):
    """The details in a worker's discovery record."""

    card: ModelCard
    role: Role = "aggregated"
    ranks: Annotated[int, Meta(ge=1, le=1024)] = 1
    max_requests: Positive | None = None
    # Workers with the same one can hand each other KV.
    kv_format: str | None = None
    needs_prefill: bool = False
    # As in MediaSpec, if this worker encodes.
    encoder: str | None = None
    # A digest of all of the weights. Workers of the first release give none, nor do those that cannot read them.
    weights: str | UnsetType = UNSET

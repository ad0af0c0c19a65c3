"""Fetches a chat's images and audio, has them encoded, and gives them their places in the prompt."""

import asyncio
import base64
import hashlib
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from commutator.dispatch.dispatcher import Dispatcher
from commutator.dispatch.encoding import Attachment
from commutator.model.card import MediaSpec
from commutator.multimodal.fetch import Fetcher, decode_base64, refused
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import Fault, RequestError, unsupported
from commutator.protocol.messages import MediaSpan, unpack_tokens
from commutator.protocol.openai import MAX_CHOICES, MEDIA_PARTS, ChatRequest, Request
from commutator.runtime.tasks import all_of

MAX_MEDIA_PARTS = 32
MAX_REQUEST_MEDIA_BYTES = 44 << 20
_CONCURRENT_PARTS = 4
_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"fLaC": "audio/flac"}
_RIFF_FORMS = {b"WEBP": "image/webp", b"WAVE": "audio/wav"}
_OTHERWISE = {"image_url": "image/png", "audio_url": "audio/mpeg", "video_url": "video/mp4"}


class Prompt(Struct, frozen=True):
    tokens: bytes
    spans: tuple[MediaSpan, ...] = ()
    attachments: tuple[Attachment, ...] = ()


class Media:
    def __init__(self, spec: MediaSpec, fetcher: Fetcher, dispatcher: Dispatcher) -> None:
        self._spec = spec
        self._fetcher = fetcher
        self._dispatcher = dispatcher

    async def expand(
        self, context: RequestContext, request: ChatRequest, rendered: bytes, check_length: Callable[[bytes], object]
    ) -> Prompt:
        """Replaces each placeholder that the template printed by its file's tokens."""
        spec = self._spec
        parts = [
            (part, kind) for part in _parts_of(request) if MEDIA_PARTS.get(kind := str(part.get("type"))) == spec.kind
        ]
        if not parts:
            return Prompt(rendered)
        if len(parts) * (request.n or 1) > MAX_CHOICES:
            raise unsupported("n", f"media parts times `n` may be at most {MAX_CHOICES}")
        tokens = unpack_tokens(rendered)
        if (count := tokens.count(spec.placeholder)) != len(parts):
            raise refused(
                f"The prompt has {count} places for {len(parts)} {spec.kind} parts. Remove the model's own marker "
                f"for {spec.kind} from the text, and put these parts in user messages."
            )
        attachments = []
        for (part, kind), content in zip(parts, await _contents(parts, self._fetcher), strict=True):
            low_detail = isinstance(source := part[kind], dict) and source.get("detail") == "low"
            # The hash is cryptographic, since a collision would show one client's image to another.
            digest = hashlib.sha256(content + bytes([low_detail])).digest()
            attachments.append(Attachment(digest, content, low_detail))
        encodings: list[bytes] = []
        # They go a few at a time, so that a prompt which cannot fit does not keep the encoders busy for long.
        while batch := attachments[len(encodings) : len(encodings) + _CONCURRENT_PARTS]:
            encodings += await all_of(self._dispatcher.encode(context, one) for one in batch)
            check_length(b"".join(encodings))
        spans, position = [], 0
        for attachment, encoded in zip(attachments, encodings, strict=True):
            own = unpack_tokens(encoded)
            position = tokens.index(spec.placeholder, position)
            tokens[position : position + 1] = own
            first, end = own.index(spec.placeholder), len(own) - own[::-1].index(spec.placeholder)
            spans.append(MediaSpan(position + first, end - first, attachment.digest))
            position += len(own)
        return Prompt(tokens.tobytes(), tuple(spans), tuple(attachments))


async def inline_urls(request: Request, fetcher: Fetcher) -> None:
    """Replaces URLs by their content, since a text engine would otherwise open any URL that a client names."""
    # Parts are found by their keys, since engines guess a part's `type` when it is missing.
    named = [(part, kind) for part in _parts_of(request) for kind in _OTHERWISE if part.get(kind) is not None]
    named = [(part, kind) for part, kind in named if not _url_of(part, kind).startswith("data:")]
    for (part, kind), content in zip(named, await _contents(named, fetcher) if named else (), strict=True):
        known = [name for start, name in _SIGNATURES.items() if content.startswith(start)]
        media_type = known[0] if known else _RIFF_FORMS.get(content[8:12], _OTHERWISE[kind])
        url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
        part[kind] = {**part[kind], "url": url} if isinstance(part[kind], dict) else url


def _parts_of(request: Request) -> list[dict[str, Any]]:
    messages = request.body.get("messages")
    return [
        part
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict) and isinstance(content := message.get("content"), list)
        for part in content
        if isinstance(part, dict)
    ]


def _url_of(part: dict[str, Any], kind: str, field: str = "url") -> str:
    source = part.get(kind)
    if not isinstance(text := source.get(field) if isinstance(source, dict) else source, str):
        raise refused(f"An `{kind}` part needs `{kind}.{field}`.")
    return text


async def _contents(parts: list[tuple[dict[str, Any], str]], fetcher: Fetcher) -> list[bytes]:
    if len(parts) > MAX_MEDIA_PARTS:
        raise unsupported("messages", f"a request may hold at most {MAX_MEDIA_PARTS} images and sounds")
    places, total = asyncio.Semaphore(_CONCURRENT_PARTS), 0

    async def content_of(part: dict[str, Any], kind: str) -> bytes:
        nonlocal total
        async with places:
            inline = kind == "input_audio"
            content = decode_base64(_url_of(part, kind, "data")) if inline else await fetcher.fetch(_url_of(part, kind))
        total += len(content)
        if total > MAX_REQUEST_MEDIA_BYTES:
            message = f"A request's media may total {MAX_REQUEST_MEDIA_BYTES >> 20} MiB."
            raise RequestError(Fault.TOO_LARGE, message, param="messages")
        return content

    return await all_of(content_of(*part) for part in parts)

"""`out=mistralrs` runs mistral.rs in this process, as a text engine."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event, Lock
from typing import Any

import msgspec

from commutator.engines.spec import EngineArguments, EngineSpec, positive_int
from commutator.protocol.channel import Channel
from commutator.protocol.engine import EngineLimits, TextEngine
from commutator.protocol.errors import Fault, RequestError, SetupError, invalid, unsupported
from commutator.protocol.messages import TextRequest
from commutator.protocol.openai import ChatRequest, Nvext, text_of

_DTYPES = {"auto": "Auto", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_MAX_UNREAD_CHUNKS = 4096
_UNSUPPORTED = ("min_tokens", "stop_token_ids", "cache_salt", "functions", "audio", "web_search_options")


def _runner_options(spec: EngineSpec) -> dict[str, Any]:
    parser = EngineArguments(spec)
    parser.add_argument("--max-seqs", type=positive_int, metavar="N", default=32)
    parser.add_argument("--prefix-cache-n", type=int, metavar="N")
    parser.add_argument("--in-situ-quant", metavar="KIND")
    parser.add_argument("--chat-template", metavar="FILE")
    parser.add_argument("--no-paged-attn", action="store_true")
    parser.add_argument("--seed", type=int, metavar="N")
    return {name: value for name, value in vars(parser.parse_args(spec.arguments)).items() if value is not None}


def prepare(spec: EngineSpec) -> None:
    _runner_options(spec)
    if spec.model.gguf is None:
        spec.model.fetch_weights()


class MistralRs(TextEngine):
    # Text completions cannot stream in mistral.rs, and so could not be cancelled.
    tasks = ("chat",)

    def __init__(self, spec: EngineSpec) -> None:
        from mistralrs import ModelDType, Runner, Which

        options = _runner_options(spec)
        source, dtype = spec.model, getattr(ModelDType, _DTYPES[spec.dtype])
        try:
            if source.gguf:
                which = Which.GGUF(source.folder, Path(source.gguf).name, dtype=dtype)
            else:
                which = Which.Plain(source.folder, dtype=dtype)
            self._runner = Runner(which, token_source="none", **options)
        except BaseException as error:
            # A Rust panic is no Exception.
            raise SetupError(f"mistral.rs did not start: {error}") from error
        self.limits = EngineLimits(max_requests=options["max_seqs"])
        # The runner refuses a second caller while one is handing over a request.
        self._sending = Lock()
        # Reading a stream blocks, so each one that runs has a thread.
        self._threads = ThreadPoolExecutor(options["max_seqs"], thread_name_prefix="mistralrs")

    async def generate(self, request: TextRequest) -> AsyncGenerator[dict[str, Any], None]:
        chat = ChatRequest.parse(msgspec.json.decode(request.body))
        options = _request_options(chat)
        loop = asyncio.get_running_loop()
        chunks: Channel[Any] = Channel(_MAX_UNREAD_CHUNKS)
        abandoned = Event()
        # Each choice is a request of its own, because a stream of several ends with the first to finish.
        unfinished = chat.n or 1
        for index in range(unfinished):
            self._threads.submit(self._read, options, index, chunks, abandoned, loop.call_soon_threadsafe)
        usage = {"prompt_tokens": 0, "completion_tokens": 0}
        try:
            async for index, chunk in chunks:
                if chunk is None:
                    if not (unfinished := unfinished - 1):
                        break
                    continue
                if chunk.usage:
                    usage["prompt_tokens"] = chunk.usage.prompt_tokens
                    usage["completion_tokens"] += chunk.usage.completion_tokens
                yield {"choices": [_as_choice(index, choice) for choice in chunk.choices]}
            yield {"choices": [], "usage": usage}
        finally:
            abandoned.set()

    def _read(
        self, options: dict[str, Any], index: int, chunks: Channel[Any], abandoned: Event, soon: Callable[..., object]
    ) -> None:
        from mistralrs import ChatCompletionRequest

        started = False
        try:
            if not abandoned.is_set():
                with self._sending:
                    stream = self._runner.send_chat_completion_request(ChatCompletionRequest(**options))
                # Dropping the stream cancels the request.
                for chunk in stream:
                    started = True
                    if abandoned.is_set():
                        return
                    soon(chunks.put, (index, chunk))
                soon(chunks.put, (index, None))
        except BaseException as error:
            # mistral.rs raises ValueError for everything. Its checks of a request come before any output.
            refused = isinstance(error, ValueError | TypeError) and not started and "channel" not in str(error).lower()
            failure = invalid(str(error)) if refused else RequestError(Fault.INTERNAL, f"mistral.rs failed: {error}")
            soon(chunks.close, failure)


def _request_options(chat: ChatRequest) -> dict[str, Any]:
    from mistralrs import ToolChoice

    nvext = chat.nvext or Nvext()
    for name in _UNSUPPORTED:
        if chat.body.get(name) or getattr(nvext, name, None):
            raise unsupported(name, "mistral.rs cannot honour it")
    if chat.seed is not None and chat.temperature != 0:
        raise unsupported("seed", "mistral.rs has one seed for all requests")
    tools, tool_choice = chat.body.get("tools"), chat.body.get("tool_choice") or "auto"
    if tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "mistral.rs's Python API cannot force a call")
    schema = chat.output_schema
    return {
        "model": "default",
        "messages": [_as_message(message) for message in chat.messages],
        "stream": True,
        "max_tokens": chat.token_limit,
        "ignore_eos": bool(chat.ignore_eos or nvext.ignore_eos),
        "stop_seqs": [chat.stop] if isinstance(chat.stop, str) else chat.stop,
        "temperature": 1.0 if chat.temperature is None else chat.temperature,
        "top_k": chat.top_k if chat.top_k and chat.top_k > 0 else None,
        "top_p": chat.top_p,
        "min_p": chat.min_p,
        "presence_penalty": chat.presence_penalty,
        "frequency_penalty": chat.frequency_penalty,
        "repetition_penalty": chat.repetition_penalty,
        "logit_bias": chat.logit_bias,
        "logprobs": chat.logprob_alternatives is not None,
        "top_logprobs": chat.logprob_alternatives,
        "grammar": schema,
        "grammar_type": "json_schema" if schema else None,
        "tool_schemas": [json.dumps(tool) for tool in tools] if tools else None,
        "tool_choice": (ToolChoice.Auto if tool_choice == "auto" else ToolChoice.NoTools) if tools else None,
        "enable_thinking": (chat.chat_template_kwargs or {}).get("enable_thinking"),
        "reasoning_effort": chat.body.get("reasoning_effort"),
    }


def _as_message(message: dict[str, Any]) -> dict[str, str]:
    """Passes on text only, since mistral.rs would fetch a URL or read a local file with none of our checks."""
    content = text_of(message.get("content"))
    if calls := message.get("tool_calls"):
        content += json.dumps([call.get("function") for call in calls if isinstance(call, dict)])
    role = str(message.get("role"))
    return {"role": "system" if role == "developer" else role, "content": content}


def _as_choice(index: int, choice: Any) -> dict[str, Any]:
    if choice.finish_reason == "error":
        raise RequestError(Fault.INTERNAL, "mistral.rs failed on this request. Its log has the cause.")
    delta = choice.delta
    calls = [
        {
            "index": call.index,
            "id": call.id,
            "type": "function",
            "function": {"name": call.function.name, "arguments": call.function.arguments},
        }
        for call in delta.tool_calls or ()
    ]
    result = {
        "index": index,
        "delta": {"content": delta.content, "reasoning_content": delta.reasoning_content, "tool_calls": calls},
        "finish_reason": choice.finish_reason,
    }
    if chosen := choice.logprobs:
        top = [_as_logprob(other.bytes or "", other.logprob) for other in chosen.top_logprobs]
        result["logprobs"] = {"content": [{**_as_logprob(chosen.token, chosen.logprob), "top_logprobs": top}]}
    return result


def _as_logprob(token: str, logprob: float) -> dict[str, Any]:
    return {"token": token, "logprob": max(logprob, -9999.0), "bytes": list(token.encode())}

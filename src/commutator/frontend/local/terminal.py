"""`in=text` and `in=stdin`."""

import asyncio
import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from commutator.frontend.local.prompting import ask
from commutator.pipeline.catalog import Catalog
from commutator.pipeline.generation import Delta, Sink
from commutator.protocol.errors import RequestError, SetupError
from commutator.protocol.text import encoding_of

log = logging.getLogger(__name__)

# A terminal would take these as commands.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_stdin() -> str:
    raw = sys.stdin.buffer.read()
    try:
        prompt = raw.decode(encoding_of(raw)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeError as error:
        raise SetupError(f"Standard input is not UTF-8 text: {error}") from error
    if not prompt.strip():
        raise SetupError("Standard input is empty. Pipe a prompt in, or choose another input, such as in=http.")
    return prompt


async def answer_once(catalog: Catalog, model: str, prompt: str) -> int:
    """Returns the exit status."""
    return 0 if await _Printer().answer(catalog, model, [{"role": "user", "content": prompt}]) else 1


async def chat(
    catalog: Catalog, model: str, on_interrupt: Callable[[Callable[[], object]], AbstractContextManager[None]]
) -> int:
    # This is imported here, so that a server does not pay for it.
    from prompt_toolkit import PromptSession

    session: PromptSession[str] = PromptSession()
    messages: list[dict[str, Any]] = []
    log.info("Chatting with %s. Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.", model)
    while True:
        try:
            line = await session.prompt_async("> ", handle_sigint=False)
        except (EOFError, KeyboardInterrupt):
            return 0
        if line.strip() == "/clear":
            messages.clear()
        elif line.strip():
            question = {"role": "user", "content": line.encode(errors="replace").decode()}
            printer = _Printer()
            answering = asyncio.create_task(printer.answer(catalog, model, [*messages, question]))
            try:
                with on_interrupt(answering.cancel):
                    await asyncio.wait([answering])
            finally:
                answering.cancel()
            if answering.cancelled() or answering.result():
                messages += [question, {"role": "assistant", "content": "".join(printer.pieces)}]


class _Printer(Sink):
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._reasoned = False
        self._on_terminal = sys.stdout.isatty()

    def put(self, delta: Delta) -> bool:
        self.pieces.append(delta.text)
        if self._on_terminal and (reasoning := (delta.extra or {}).get("reasoning_content")):
            print(f"\x1b[2m{_CONTROL_CHARACTERS.sub('', reasoning)}\x1b[0m", end="")
            self._reasoned = True
        if delta.text and self._reasoned:
            print("\n")
            self._reasoned = False
        print(_CONTROL_CHARACTERS.sub("", delta.text) if self._on_terminal else delta.text, end="", flush=True)
        return True

    def start_over(self) -> bool:
        return not self.pieces

    async def answer(self, catalog: Catalog, model: str, messages: list[dict[str, Any]]) -> bool:
        try:
            try:
                await (await ask(catalog, model, messages)).run(self)
            finally:
                if self.pieces:
                    print(flush=True)
        except RequestError as error:
            log.error("%s", error)
            return False
        return True

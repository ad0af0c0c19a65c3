"""`in=text` and `in=stdin`."""

import asyncio
import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing
from typing import Any

from commutator.frontend.prompting import ask, encoding_of
from commutator.pipeline.catalog import Catalog
from commutator.protocol.errors import RequestError, SetupError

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
    return 0 if await _print_answer(catalog, model, [{"role": "user", "content": prompt}], []) else 1


async def chat(
    catalog: Catalog, model: str, on_interrupt: Callable[[Callable[[], object]], AbstractContextManager[None]]
) -> int:
    # Imported here, so that a server does not pay for it.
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
            pieces: list[str] = []
            answering = asyncio.create_task(_print_answer(catalog, model, [*messages, question], pieces))
            try:
                with on_interrupt(answering.cancel):
                    await asyncio.wait([answering])
            finally:
                answering.cancel()
            if answering.cancelled() or answering.result():
                messages += [question, {"role": "assistant", "content": "".join(pieces)}]


async def _print_answer(catalog: Catalog, model: str, messages: list[dict[str, Any]], pieces: list[str]) -> bool:
    """Adds the text to `pieces` as it comes, so that an interrupted answer is kept."""
    on_terminal = sys.stdout.isatty()
    try:
        try:
            async with aclosing((await ask(catalog, model, messages)).deltas) as deltas:
                async for ready in deltas:
                    pieces.append(text := "".join(delta.text for delta in ready))
                    print(_CONTROL_CHARACTERS.sub("", text) if on_terminal else text, end="", flush=True)
        finally:
            if pieces:
                print(flush=True)
    except RequestError as error:
        log.error("%s", error)
        return False
    return True

"""Reads tool calls in each model's format. A reader starts after its opener, and returns whether all was well."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from commutator.model.parsing.output import Output
from commutator.model.parsing.reader import SPACE, Emit, Reader, Steps
from commutator.model.parsing.schemas import ArgumentWriter
from commutator.model.parsing.values import json_text, json_value, loaded, python_value

_NAME = re.compile(r"[\w.:/-]*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_SEPARATORS = re.compile(r"[\s,;]*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_UP_TO_BRACKET = re.compile(r"[^<>\n]*")


@dataclass(frozen=True)
class CallFormat:
    read: Callable[[Reader, Output], Steps[bool]]
    openers: tuple[str, ...] = ()
    # These are the format's other markers. Any of them may be a special token.
    markers: tuple[str, ...] = ()
    # A call may also begin the answer with no opener.
    bare: bool = False
    # This pattern is found in the chat templates of the format.
    clue: str = "(?!)"


def json_calls(reader: Reader, output: Output, *, only_known: bool = False) -> Steps[bool]:
    """Reads objects with a name and arguments: one, several in a row, or a list."""
    in_list = yield from reader.then("[")
    while True:
        if not (yield from _json_call(reader, output, only_known)):
            return False
        if (yield from reader.after(_SEPARATORS)) != "{":
            break
    if in_list:
        yield from reader.take("]")
    return True


def list_of_known_calls(reader: Reader, output: Output) -> Steps[bool]:
    return (yield from reader.after(SPACE)) == "[" and (yield from json_calls(reader, output, only_known=True))


def _json_call(reader: Reader, output: Output, only_known: bool) -> Steps[bool]:
    """With `only_known` there was no marker, so an object is a call only if it names a tool and holds nothing else."""
    if not (yield from reader.then("{")):
        return False
    name = arguments = None
    started = False
    while (yield from reader.after(_SEPARATORS)) == '"':
        key = loaded((yield from json_text(reader)))
        if not (yield from reader.then(":")):
            break
        following = yield from reader.after(SPACE)
        if name and not started and key in _ARGUMENT_KEYS and following == "{":
            started = True
            output.call(name)
            yield from json_value(reader, output.arguments)
            continue
        if only_known and not started and key not in (*_ARGUMENT_KEYS, "name", "type", "id"):
            return False
        if (value := (yield from json_text(reader))) is None:
            break
        if key in _ARGUMENT_KEYS:
            # Some models write them as a string of JSON.
            arguments = loaded(value) if value[0] == '"' else value if value[0] == "{" else None
        elif key == "name" and not name:
            name = loaded(value)
            if not name or not isinstance(name, str) or (only_known and name not in output.tools):
                return False
    if not name:
        return False
    whole = yield from reader.then("}")
    if not started:
        output.call(name)
        output.arguments(arguments or ("{}" if whole else ""))
    output.end_call()
    return True


def _hermes(reader: Reader, output: Output) -> Steps[bool]:
    if not (yield from json_calls(reader, output)):
        return False
    yield from reader.span(_SPARE_BRACES)
    yield from reader.take("</tool_call>")
    return True


def _named_call(reader: Reader, output: Output, name: str) -> Steps[bool]:
    """The name has been read, and the arguments follow as JSON."""
    if not name or (yield from reader.after(SPACE)) != "{":
        return False
    output.call(name)
    yield from json_value(reader, output.arguments)
    output.end_call()
    return True


def _mistral(reader: Reader, output: Output) -> Steps[bool]:
    yield from reader.space()
    if not (name := (yield from reader.span(_NAME))):
        return (yield from json_calls(reader, output))
    if (yield from reader.take("[CALL_ID]")):
        yield from reader.span(_NAME)
    yield from reader.take("[ARGS]")
    return (yield from _named_call(reader, output, name))


def deepseek_marker(mark: str) -> str:
    return "<\uff5ctool\u2581" + mark.replace(" ", "\u2581") + "\uff5c>"


def _deepseek_v3(reader: Reader, output: Output) -> Steps[bool]:
    """V3 writes `function`, the name and a fenced block. V3.1 writes the name and plain JSON."""
    called = False
    while (yield from reader.then(deepseek_marker("call begin"))):
        name = yield from reader.span(_NAME)
        yield from reader.then(deepseek_marker("sep"))
        name = (yield from reader.span(_NAME)) or name
        yield from reader.then("```json")
        if not (called := (yield from _named_call(reader, output, name))):
            return False
        yield from reader.then("```")
        yield from reader.then(deepseek_marker("call end"))
        output.end_call()
    yield from reader.then(deepseek_marker("calls end"))
    return called


def _qwen3_coder(reader: Reader, output: Output) -> Steps[bool]:
    yield from reader.then("<function=")
    name = yield from reader.span(_NAME)
    if not name or not (yield from reader.take(">")):
        return False
    following = yield from reader.then("<parameter=", "</function>")
    if not following and (yield from reader.peek()):
        return False
    output.call(name)
    arguments = ArgumentWriter(output.tools.get(name, {}), output.arguments)
    unseen = dict.fromkeys(arguments.keys())
    while following == "<parameter=":
        key = yield from reader.span(_UP_TO_BRACKET)
        yield from reader.take(">\n", ">")
        arguments.start(key)
        unseen.pop(key, None)
        following = yield from _xml_value(reader, arguments.write, tuple(f"\n<parameter={other}>" for other in unseen))
        if following:
            arguments.finish()
    if following:
        arguments.close()
    yield from reader.then("</tool_call>")
    output.end_call()
    return True


def _xml_value(reader: Reader, emit: Emit, next_tags: tuple[str, ...]) -> Steps[str | None]:
    """Returns the tag that follows the value."""
    following = None
    ends = ("\n</parameter>", "</parameter>", "\n</function>\n</tool_call>", *next_tags)
    while not following and (end := (yield from reader.until(ends, emit))):
        if not end.endswith("</parameter>"):
            # The model left the closing tag out.
            reader.text = end.lstrip() + reader.text
        # A closing tag is part of the value unless the next tag follows it.
        space = yield from reader.space()
        following = yield from reader.take("<parameter=", "</function>", "</tool_call>")
        if not following and (yield from reader.peek()):
            emit(end + space.removesuffix("\n"))
            reader.text = "\n" * space.endswith("\n") + reader.text
        elif not following:
            following = "</function>"
    return following


def _pythonic(reader: Reader, output: Output) -> Steps[bool]:
    in_list = yield from reader.then("[")
    yield from reader.space()
    called = False
    while name := (yield from reader.span(_NAME)):
        # Prose can look like this too.
        if name not in output.tools or not (yield from reader.take("(")):
            return False
        lead = "{"
        while (yield from reader.after(_SEPARATORS)) and (key := (yield from reader.span(_NAME))):
            if not (yield from reader.then("=")):
                return False
            if lead == "{":
                output.call(name)
            output.arguments(f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
            lead = ", "
            if not (yield from python_value(reader, output.arguments)):
                break
        if lead == "{":
            if (yield from reader.peek()) != ")":
                return False
            output.call(name)
        called = True
        if (yield from reader.then(")")):
            output.arguments("{}" if lead == "{" else "}")
        yield from reader.span(_SEPARATORS)
        output.end_call()
    if called and in_list:
        yield from reader.take("]")
    yield from reader.then(*_PYTHONIC_CLOSERS)
    return called


def _llama3_json(reader: Reader, output: Output) -> Steps[bool]:
    return json_calls(reader, output, only_known=True)


_PYTHONIC_OPENERS = ("<|python_start|>", "<|tool_call_start|>", "<function_calls>")
_PYTHONIC_CLOSERS = ("<|python_end|>", "<|tool_call_end|>", "</function_calls>")
_DEEPSEEK_MARKERS = tuple(map(deepseek_marker, ("call begin", "sep", "call end", "calls end")))

# The formats' clues are tried in this order.
CALL_FORMATS = {
    "qwen3_coder": CallFormat(
        _qwen3_coder, ("<tool_call>", "<function="), ("</tool_call>",), clue=r"(?s)<tool_call>.*<parameter="
    ),
    "deepseek_v3": CallFormat(
        _deepseek_v3, (deepseek_marker("calls begin"),), _DEEPSEEK_MARKERS, clue=deepseek_marker("sep")
    ),
    "mistral": CallFormat(_mistral, ("[TOOL_CALLS]",), ("[ARGS]", "[CALL_ID]"), clue=r"\[TOOL_CALLS\]"),
    "granite": CallFormat(json_calls, ("<|tool_call|>", "<tool_call>"), clue=r"<\|tool_call\|> followed by"),
    "hermes": CallFormat(_hermes, ("<tool_call>",), ("</tool_call>",), clue=r'(?s)<tool_call>.{0,200}"arguments\\?"'),
    "pythonic": CallFormat(
        _pythonic,
        _PYTHONIC_OPENERS,
        _PYTHONIC_CLOSERS,
        bare=True,
        clue=r"<\|tool_(call|list)_start\|>|List of tools: \[|<function_calls></function_calls>|\[func_name1\(",
    ),
    "llama3_json": CallFormat(
        _llama3_json, ("<|python_tag|>", "<|python_start|>"), ("<|python_end|>",), True, '"parameters": dictionary'
    ),
}

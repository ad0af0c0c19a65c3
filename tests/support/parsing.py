import itertools
import json

from commutator.model.parsing.calls import CALL_FORMATS, deepseek_marker
from commutator.model.parsing.output import Kind
from commutator.model.parsing.parser import HARMONY, REASONING_FORMATS, Parser, Syntax


def syntax_for(calls, reasoning, tools):
    return Syntax(CALL_FORMATS.get(calls), REASONING_FORMATS.get(reasoning), calls == HARMONY, tools=tools)


def parse(syntax, text, cuts=(1,), hidden=(), last=True):
    """The content, the reasoning, and each call's name and arguments."""
    parser, pieces, sizes = Parser(syntax, hidden), [], itertools.cycle(cuts)
    while text:
        size = next(sizes)
        pieces += parser.push(text[:size])
        text = text[size:]
    pieces += parser.push("", last=last)
    calls = []
    for kind, piece in pieces:
        if kind is Kind.CALL:
            calls.append((piece, ""))
        elif kind is Kind.ARGUMENTS:
            calls[-1] = (calls[-1][0], calls[-1][1] + piece)
    content, reasoning = ("".join(text for kind, text in pieces if kind is k) for k in (Kind.CONTENT, Kind.REASONING))
    return content, reasoning, calls


def _objects(calls, key="arguments"):
    return [json.dumps({"name": name, key: arguments}) for name, arguments in calls]


def _xml(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _fenced(name, arguments):
    return (
        f"{deepseek_marker('call begin')}function{deepseek_marker('sep')}{name}\n```json\n{json.dumps(arguments)}\n```"
    )


WRITERS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls)),
    "qwen3_coder": lambda calls: "\n".join(_xml(*call) for call in calls),
    "llama3_json": lambda calls: "; ".join(_objects(calls, "parameters")),
    "mistral": lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in calls),
    "pythonic": lambda calls: f"[{', '.join(_python(*call) for call in calls)}]",
    "deepseek_v3": lambda calls: (
        deepseek_marker("calls begin")
        + "\n".join(_fenced(*call) + deepseek_marker("call end") for call in calls)
        + deepseek_marker("calls end")
    ),
    "granite": lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]",
    HARMONY: lambda calls: "<|start|>assistant".join(
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"
        for name, arguments in calls
    ),
}

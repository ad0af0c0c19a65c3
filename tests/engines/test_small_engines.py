import json
import sys
import textwrap

import openai
import pytest

from commutator.engines.registry import load_engine
from commutator.protocol.errors import SetupError
from tests.support.engines import spec_for


@pytest.fixture
def engine_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source):
        (tmp_path / "engine.py").write_text(textwrap.dedent(source))
        return str(tmp_path / "engine.py")

    return write


async def test_echo_core_returns_the_whole_templated_prompt(stack, tiny):
    await stack.add_worker(spec_for("echo_core", tiny, "--delay-ms", 0))
    (choice,) = (await stack.chat()).choices
    assert (choice.message.content, choice.finish_reason) == ("user: helloassistant: ", "stop")


async def test_echo_full_needs_no_model(stack):
    await stack.add_worker(spec_for("echo_full", None, "--delay-ms", 0))
    messages = [{"role": "user", "content": " one  two\n한글 "}]
    assert (await stack.chat(messages=messages)).choices[0].message.content == " one  two\n한글 "
    cut = await stack.chat(messages=messages, max_tokens=2, n=2)
    assert [(choice.message.content, choice.finish_reason) for choice in cut.choices] == [(" one  two", "length")] * 2
    with pytest.raises(openai.BadRequestError, match="does not serve completions"):
        await stack.client.completions.create(model="m", prompt="a")


async def test_pytok_sees_its_request_and_its_arguments(stack, tiny, engine_file):
    source = """
        import json, sys
        async def generate(request):
            yield {"token_ids": list(json.dumps([request, sys.argv[1:]]).encode())}
    """
    await stack.add_worker(spec_for("pytok", tiny, "--mine", target=engine_file(source)))
    answer = await stack.client.completions.create(model="m", prompt="hi", temperature=0.5, max_tokens=1000)
    request, argv = json.loads(answer.choices[0].text)
    assert answer.choices[0].finish_reason == "stop"
    assert (request["token_ids"], request["eos_token_ids"], request["model"]) == ([104, 105], [256], "m")
    assert request["stop_conditions"]["max_tokens"] == 1000
    assert (request["sampling_options"]["temperature"], request["sampling_options"]["top_p"]) == (0.5, None)
    assert argv == ["--model-path", tiny.folder, "--model-name", "m", "--kv-cache-block-size", "16", "--mine"]


async def test_pytok_logprobs_and_finish_reason(stack, tiny, engine_file):
    source = """
        async def generate(request):
            top = [[{"token_id": 98, "logprob": float("-inf"), "rank": 1}]]
            yield {"token_ids": [97], "log_probs": [-0.5], "top_logprobs": top, "finish_reason": "eos"}
    """
    await stack.add_worker(spec_for("pytok", tiny, target=engine_file(source)))
    (choice,) = (await stack.chat(logprobs=True, top_logprobs=1)).choices
    (entry,) = choice.logprobs.content
    assert (choice.finish_reason, entry.token, entry.logprob) == ("stop", "a", -0.5)
    assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == ("b", -9999)


@pytest.mark.parametrize(
    ("kind", "body", "status", "message"),
    [
        ("pytok", "raise ValueError('your fault'); yield", 400, "your fault"),
        ("pystr", "raise ValueError('your fault'); yield", 400, "your fault"),
        ("pytok", "raise KeyError('my fault'); yield", 500, "my fault"),
        ("pytok", "yield 'text'", 500, "must yield"),
        ("pytok", "yield {'tokens': [1]}", 500, "must yield"),
        ("pystr", "yield 'text'", 500, "cannot be read"),
    ],
)
async def test_errors_say_whose_fault_they_are(stack, tiny, engine_file, kind, body, status, message):
    await stack.add_worker(spec_for(kind, tiny, target=engine_file(f"async def generate(request):\n    {body}")))
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        await stack.chat(stream=True)
    assert caught.value.status_code == status


async def test_pystr_gets_the_whole_request_and_its_chunks_are_joined(stack, engine_file):
    source = """
        async def generate(request):
            for delta in (
                {"role": "assistant", "content": request["own_field"]},
                {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": {"name": "f"}}]},
                {"tool_calls": [{"index": 0, "function": {"arguments": '{"x"'}}]},
                {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
            ):
                yield {"choices": [{"index": 0, "delta": delta}]}
            yield {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    """
    await stack.add_worker(spec_for("pystr", target=engine_file(source)))
    answer = await stack.chat(extra_body={"own_field": "mine"})
    message = answer.choices[0].message
    assert (message.content, answer.usage.total_tokens) == ("mine", 7)
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("f", '{"x": 1}')]
    chunks = await stack.chunks(extra_body={"own_field": "mine"})
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 5 + ["stop"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\n1 / 0", r'(?s)engine.py", line 2.*ZeroDivisionError'),
        ("def generate(:", "SyntaxError"),
        ("def generate(request): pass", "must define `async def generate"),
    ],
)
def test_a_broken_file_shows_its_own_error(engine_file, source, message):
    with pytest.raises(SetupError, match=message):
        load_engine(spec_for("pystr", target=engine_file(source)))

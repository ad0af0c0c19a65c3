import json

import pexpect
import pytest

from tests.support.commands import COMMUTATOR

# Answers with the number of messages, and a terminal command that must not get through.
COUNTING_ENGINE = """
import asyncio
print("noise from the engine")

async def generate(request):
    yield {"choices": [{"delta": {"content": f"\\x1b]0;title\\x07 seen {len(request['messages'])}."}}]}
    if request["messages"][-1]["content"] == "forever":
        await asyncio.Event().wait()
"""


@pytest.fixture
def counting_engine(tmp_path):
    (tmp_path / "count.py").write_text(COUNTING_ENGINE)
    return f"out=pystr:{tmp_path / 'count.py'}"


@pytest.mark.parametrize("flags", [(), ("--discovery", "memory")])
def test_a_piped_prompt_gets_its_answer_and_nothing_else(run, flags):
    result = run("run", "out=echo_full", *flags, stdin="two\nlines é\n")
    assert (result.returncode, result.stdout) == (0, "two\nlines é\n")


def test_an_engines_prints_stay_out_of_the_answer(run, counting_engine):
    result = run("run", counting_engine, stdin="a")
    assert "noise" in result.stderr
    assert "noise" not in result.stdout


def test_a_refused_prompt_fails_the_command(run, tiny):
    result = run("run", "out=echo_core", tiny.folder, stdin="a" * 2000)
    assert (result.returncode, result.stdout) == (1, "")
    assert "maximum context length is 1024" in result.stderr


def test_stdin_reaches_a_worker_that_runs_elsewhere(start, run):
    for name in ("one", "two"):
        start("run", "in=dyn://a.b.c", "out=echo_full", "--model-name", name).ready()
    assert "one, two. Choose one with --model-name" in run("run", "out=dyn", stdin="hi").stderr
    assert run("run", "out=dyn", "--model-name", "two", stdin="hi").stdout == "hi\n"


def test_the_terminal_chat_remembers_forgets_and_survives_ctrl_c(environment, counting_engine):
    with pexpect.spawn(COMMUTATOR, ["run", counting_engine], env=environment, encoding="utf-8", timeout=60) as chat:
        for line, seen in [("a", 1), ("forever", 3), ("b", 5), ("/clear\rc", 1)]:
            chat.expect(">")
            chat.send(line + "\r")
            chat.expect_exact(f"seen {seen}.")
            assert "\x1b]0;" not in chat.before
            if line == "forever":
                chat.sendintr()
        chat.expect(">")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


def test_a_batch_writes_beside_its_input_and_never_twice(run, tmp_path, tiny):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\nbroken\n{"text": "b"}\n')
    command = ("run", f"in=batch:{tmp_path / 'in.jsonl'}", "out=echo_core", tiny.folder, "--workers", 2)
    result = run(*command)
    written = (tmp_path / "output.jsonl").read_text()
    assert [json.loads(line)["response"] for line in written.splitlines()] == [f"user: {x}assistant: " for x in "ab"]
    assert (result.returncode, "line 2" in result.stderr, "3/3" in result.stderr) == (1, True, True)
    assert "would be overwritten" in run(*command).stderr
    assert (tmp_path / "output.jsonl").read_text() == written

import asyncio
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from commutator import Deployment, SetupError
from commutator.model.source import ModelSource
from tests.support.commands import Command
from tests.support.hub import DISTILGPT2
from tests.support.waiting import wait_for

ECHO = ("out=echo_full", "--", "--delay-ms", 0)


def ask(deployment, text="hello"):
    body = {"model": deployment.model, "messages": [{"role": "user", "content": text}]}
    response = httpx2.post(f"{deployment.url}/chat/completions", json=body, trust_env=False)
    return response.json()["choices"][0]["message"]["content"]


def running(processes):
    return [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]


def test_it_starts_on_any_thread_needs_no_etcd_and_leaves_nothing(monkeypatch):
    monkeypatch.setenv("ETCD_ENDPOINTS", "127.0.0.1:1")
    before, deployment = set(psutil.Process().children(recursive=True)), Deployment("--workers", 2, *ECHO)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(deployment.__enter__).result()
    started = set(psutil.Process().children(recursive=True)) - before
    assert (ask(deployment), len(started)) == ("hello", 3)
    deployment.__exit__()
    assert not running(started)
    with pytest.raises(SetupError, match="not running"):
        ask(deployment)


async def test_two_start_side_by_side_and_the_loop_keeps_turning(tiny, tmp_path):
    (tmp_path / "own.jinja").write_text("[{{ messages[0].content }}]")

    async def use(*arguments):
        async with Deployment(*arguments) as deployment:
            return await asyncio.to_thread(ask, deployment)

    templated = use("out=echo_core", tiny.folder, "--chat-template", tmp_path / "own.jinja")
    assert await asyncio.gather(use(*ECHO), templated) == ["hello", "[hello]"]


def test_a_failed_start_raises_the_root_cause(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "slow.py").write_text("import time; time.sleep(100)")
    for deployment, cause in [
        (Deployment(f"out=pystr:{tmp_path}/broken.py"), "ZeroDivisionError"),
        (Deployment("--workers", "many"), "^argument --workers"),
        (Deployment(tmp_path), "no tokenizer"),
        (Deployment(f"out=pystr:{tmp_path}/slow.py", start_timeout_s=1), "within 1 s"),
    ]:
        with pytest.raises(SetupError, match=cause), deployment:
            pass
        assert not deployment.alive


def test_it_ends_with_a_program_that_is_killed(tmp_path, environment):
    code = f"import commutator, time\nwith commutator.Deployment(*{ECHO!r}): time.sleep(100)"
    program = Command(["-c", code], tmp_path / "log", environment, program=sys.executable).ready()
    started = program.descendants(at_least=2)
    program.process.kill()
    program.process.wait()
    wait_for(lambda: not running(started))


PIPELINE = """
import sys
import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from commutator.integrations.beam import ChatModelHandler, CompletionsModelHandler

kind, model, text = sys.argv[1:]
chat = kind == "chat"
with beam.Pipeline("FnApiRunner") as pipeline:
    (
        pipeline
        | beam.Create([[{"role": "user", "content": text}] if chat else text] * 3)
        | RunInference(
            (ChatModelHandler if chat else CompletionsModelHandler)(model),
            inference_args={"max_tokens": 10, "temperature": 0},
        )
        | beam.Map(lambda result: result.inference.choices[0])
        | beam.Map(lambda choice: print(repr(choice.message.content if chat else choice.text)))
    )
"""


def run_pipeline(environment, *arguments):
    done = subprocess.run([sys.executable, "-c", PIPELINE, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Ready: ") == 1
    return done.stdout.splitlines()


def test_a_beam_pipeline_chats(environment, chat_gpt2_with_weights):
    answers = run_pipeline(environment, "chat", chat_gpt2_with_weights.folder, "What is the capital of France?")
    # This is transformers' answer too.
    assert answers == [repr("What is the capital of France?\nWhat is")] * 3


def test_a_beam_pipeline_completes_with_a_folder_that_has_no_tokenizer_json(environment, tmp_path):
    source = ModelSource.find(DISTILGPT2)
    source.fetch_weights()
    folder = shutil.copytree(source.folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    answers = run_pipeline(environment, "completions", folder, "one, two, three,")
    assert [answer.startswith("' four") for answer in answers] == [True] * 3


@pytest.mark.filterwarnings("ignore")
def test_a_bundle_runs_at_once_and_outlives_its_server(tmp_path):
    from commutator.integrations.beam import ChatModelHandler

    # It answers only when eight requests are there together, and the first time kills its frontend instead.
    (tmp_path / "engine.py").write_text(
        "import asyncio, os, pathlib\n"
        "together, mark = asyncio.Barrier(8), pathlib.Path(__file__ + '.killed')\n"
        "async def generate(request):\n"
        "    await together.wait()\n"
        "    if not mark.exists():\n"
        "        mark.touch(); os.kill(os.getppid(), 9); os._exit(1)\n"
        "    yield {'choices': [{'delta': request['messages'][0]}]}\n"
    )
    handler = ChatModelHandler(f"out=pystr:{tmp_path}/engine.py")
    server = handler.load_model()
    results = handler.run_inference([[{"role": "user", "content": str(n)}] for n in range(8)], server)
    assert [result.inference.choices[0].message.content for result in results] == list("01234567")
    assert server.locate()[2] == 1
    server._deployment.__exit__()

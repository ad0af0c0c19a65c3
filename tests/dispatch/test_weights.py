"""Two fine-tunes under one name never share a pool, KV or an answer."""

import itertools
import shutil

import msgspec
import openai
import pytest

from commutator.cluster.pool import encodes_for, same_weights
from commutator.dispatch.dispatcher import Dispatcher
from commutator.dispatch.job import LastOutput
from commutator.frontend.formats.api import new_context
from commutator.model.card import MediaSpec, ModelCard, TokenSpec, WorkerDetails
from commutator.pipeline.postprocess import OUTPUTS
from commutator.router.split import SplitMode
from commutator.worker.worker import Timeouts
from tests.support.engines import ScriptedEngine, request_for, spec_for
from tests.support.models import write_tiny_folder
from tests.support.stack import open_stack
from tests.support.waiting import until

SIZE = 8 << 20


@pytest.fixture
def tunes(tmp_path):
    """They differ in one byte, which no sample of the file covers."""
    folders = [write_tiny_folder(tmp_path / name) for name in "ab"]
    for number, folder in enumerate(folders):
        (folder / "model.safetensors").write_bytes(bytes(SIZE - 1) + bytes([number]))
    return folders


def engine(*script):
    made = ScriptedEngine(*script)
    made.kv_layout = "layout"
    return made


async def test_a_stream_moves_only_to_the_same_weights_and_otherwise_fails_at_once(stack, tunes, tmp_path):
    first = await stack.add_worker(spec_for("test", tunes[0]), engine(b"a", ...), Timeouts(drain_s=0))
    stream = await stack.chat(stream=True)
    await stack.add_worker(spec_for("test", tunes[1]), other := engine(b"X"))
    copy = shutil.copytree(tunes[0], tmp_path / "copy")
    second = await stack.add_worker(spec_for("test", copy), same := engine(b"b", ...), Timeouts(drain_s=0))
    assert [pool.size for pool in stack.catalog.models["m"]] == [2, 1]
    (model,) = (await stack.http.get("/status")).json()["models"]
    assert any("different weights" in problem for problem in model["problems"])
    first.cancel()
    await until(lambda: same.requests)
    second.cancel()
    with pytest.raises(openai.APIError, match="differ in weights"):
        [chunk async for chunk in stream]
    assert not other.requests


@pytest.mark.parametrize("old_weights_return", [False, True])
async def test_the_rest_of_an_answer_follows_its_start_to_other_weights(stack, tunes, old_weights_return):
    first = await stack.add_worker(spec_for("test", tunes[0]), engine(b"X"))
    dispatcher, context = Dispatcher(stack.catalog.dispatch, *stack.cluster.pools), new_context()
    first.cancel()
    await until(lambda: not stack.cluster.pools)
    await stack.add_worker(spec_for("test", tunes[1]), other := engine(b"a"))
    # Reasoning and the JSON that follows it are two requests.
    await dispatcher.generate(context, request_for([1], 1), LastOutput(OUTPUTS))
    if old_weights_return:
        await stack.add_worker(spec_for("test", tunes[0]), engine(b"X"))
    await dispatcher.generate(context, request_for([1, 2], 1), LastOutput(OUTPUTS), begun=True)
    assert len(other.requests) == 2


async def test_kv_is_not_taken_from_another_fine_tune(tunes):
    async with open_stack(split=SplitMode.ALWAYS) as stack:
        await stack.add_worker(spec_for("test", tunes[0], role="decode"), engine(b"ok"))
        await stack.add_worker(spec_for("test", tunes[1], role="prefill"), prefill := engine(b"X"))
        assert len({member.details.kv_format for member in stack.cluster.members.values()}) == 1
        assert (await stack.chat()).choices[0].message.content == "ok"
        assert not prefill.requests


def details(weights=msgspec.UNSET, sample=None):
    return WorkerDetails(ModelCard(1, "my model"), kv_format=sample and f"my model {sample} layout", weights=weights)


def test_a_worker_of_the_first_release_is_judged_by_its_samples():
    new, other_sample = details("full", "a" * 16), details(sample="b" * 16)
    alike = [new, details(sample="a" * 16), details(), details(sample="c" * 40)]
    assert all(same_weights(*pair) for pair in itertools.permutations(alike, 2))
    assert not same_weights(new, other_sample)
    assert not same_weights(new, details("other", "a" * 16))


def test_an_encoder_needs_the_same_files_but_not_the_same_quantization():
    tokens = TokenSpec(1, 1, 1, (), {}, {}, media=MediaSpec("image", 0, "samples"))
    quantized = WorkerDetails(ModelCard(1, "m", tokens), weights="files int8")
    encoders = [
        WorkerDetails(ModelCard(1, "m"), "encode", encoder="samples", weights=one) for one in ("files", "other")
    ]
    assert [encodes_for(encoder, quantized) for encoder in encoders] == [True, False]

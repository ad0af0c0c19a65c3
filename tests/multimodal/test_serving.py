import asyncio
import base64
import io
import threading

import numpy as np
import openai
import pytest
import soundfile
import torch

from commutator.engines.torch import media as torch_media
from commutator.multimodal import encoder as encoder_module
from commutator.multimodal.qwen2_audio import Qwen2Audio
from commutator.protocol.errors import engine_lost
from commutator.router.split import SplitMode
from commutator.worker.worker import Timeouts
from tests.support.engines import spec_for
from tests.support.media import Reference, asking, picture, sound, write_audio_model, write_image_model
from tests.support.stack import open_stack
from tests.support.waiting import until

LAYOUTS = {
    "one worker": [{"encodes": True}],
    "encode + LLM": [{}, {"role": "encode", "encodes": True}],
    "encode + prefill + decode": [{"role": "decode"}, {"role": "prefill"}, {"role": "encode", "encodes": True}],
}
ENCODER = LAYOUTS["encode + LLM"][1]


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    return write_audio_model(tmp_path_factory.mktemp("audio"))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("image"))


async def add(stack, folder, timeouts=None, **fields):
    task = await stack.add_worker(spec_for("torch", folder, "--kv-cache-blocks", 256, **fields), timeouts=timeouts)
    return task, stack.activities[task]


async def answer(stack, *contents, **options):
    response = await stack.chat(messages=asking(*contents, **options), temperature=0, max_tokens=12)
    return response.usage.prompt_tokens, response.choices[0].message.content


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["audio", "image"])
async def test_each_layout_answers_as_transformers_does(hearing, seeing, kind, layout):
    folder, one, other = (hearing, sound(), sound(1200)) if kind == "audio" else (seeing, picture(), picture("blue"))
    questions = [(one, "What is it?"), (other, "What is it?"), ("Compare", one, " with ", other)]
    expected = [Reference(folder).answer(*question) for question in questions]
    assert expected[0] != expected[1]
    async with open_stack(split=SplitMode.ALWAYS) as stack:
        activities = [(await add(stack, folder, **fields))[1] for fields in LAYOUTS[layout]]
        assert [await answer(stack, *question) for question in questions] == expected
        assert await asyncio.gather(*(answer(stack, *question) for question in questions)) == expected
        assert activities[-1].encoder.encoded == 2
        assert (activities[0].metrics.prompt_tokens["transfer"] > 0) == ("prefill" in layout)
        await until(lambda: not activities[-1].encoder._offers._open)


async def test_blocks_are_shared_up_to_an_image_and_past_it_only_if_it_is_the_same(stack, seeing):
    await add(stack, seeing, encodes=True)
    before, after = "x" * 64, "y" * 64

    async def cached(image):
        raw = await stack.client.chat.completions.with_raw_response.create(
            model="m", messages=asking(before, image, after), max_tokens=1
        )
        usage = raw.parse().usage
        assert int(raw.headers["x-commutator-predicted-cached-tokens"]) == usage.prompt_tokens_details.cached_tokens
        return usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    assert (await cached(picture()))[0] == 0
    assert (await cached(picture("blue")))[0] == 64
    hit, length = await cached(picture())
    assert length - hit <= 16


async def test_low_detail_is_one_tile_and_other_apis_take_images(stack, seeing):
    await add(stack, seeing, encodes=True)
    expected = Reference(seeing).answer(picture(), "Hi", do_image_splitting=False)
    assert await answer(stack, picture(), "Hi", detail="low") == expected
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture()).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]}]
    counted = await stack.anthropic.messages.count_tokens(model="m", messages=messages)
    assert counted.input_tokens == (await answer(stack, picture(), "Hi"))[0] > expected[0]
    source["data"] = "AAAA"
    answered = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}, *messages]
    # Only an image that is really read, and not replaced by a note, can be found to be broken.
    assert (await stack.http.post("/v1/messages/count_tokens", json={"messages": answered})).status_code == 400
    for size in ((1, 1), (400, 3)):
        assert await answer(stack, picture(size=size), "Hi")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (asking(sound()), "only text and image"),
        (asking(b"GIF89a"), "not a PNG, JPEG or WebP"),
        (asking(picture(size=(20_000, 1))), "on a side"),
        (asking(picture(), "<image>"), "2 places for 1"),
        (asking(*[picture()] * 33), "at most 32"),
        (asking(*[picture()] * 16), "maximum context length"),
        ([{**asking(picture())[0], "role": "system"}], "only `text`"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "needs `image_url.url`"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "file:///none.png"}]}], "may not be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_media_that_cannot_be_used_is_a_400(stack, seeing, messages, cause):
    await add(stack, seeing, encodes=True)
    with pytest.raises(openai.BadRequestError, match=cause):
        await stack.chat(messages=messages)


def test_an_encoder_loads_only_its_own_weights(hearing):
    model = Qwen2Audio(hearing, torch.float32, torch.device("cpu")).model
    loaded = {name.partition(".")[0] for name, weight in model.named_parameters() if not weight.is_meta}
    assert loaded == {"audio_tower", "multi_modal_projector"}


async def test_the_cache_is_bounded_and_an_evicted_file_is_encoded_again(stack, seeing, monkeypatch):
    monkeypatch.setattr(encoder_module, "CACHE_BYTES", 30_000)
    _, activity = await add(stack, seeing, encodes=True)
    question = (picture(), picture("blue"), "Hi")
    assert await answer(stack, *question) == Reference(seeing).answer(*question)
    assert activity.encoder.encoded > 2
    assert 0 < activity.encoder.cached_bytes <= 30_000


@pytest.mark.parametrize("stage", ["encoding", "lending"])
async def test_a_spare_takes_over_from_an_encoder_that_goes(stack, seeing, monkeypatch, stage):
    await add(stack, seeing)
    first, activity = await add(stack, seeing, Timeouts(drain_s=0), **ENCODER)
    reached, gone = threading.Event(), threading.Event()
    claim = torch_media.claim

    async def late_claim(*arguments, **options):
        reached.set()
        await until(gone.is_set)
        return await claim(*arguments, **options)

    if stage == "lending":
        monkeypatch.setattr(torch_media, "claim", late_claim)
    else:
        activity.encoder._encode = lambda request: reached.set() or gone.wait(20) / 0
    asked = asyncio.create_task(answer(stack, picture(), "Hi"))
    await until(reached.is_set)
    _, spare = await add(stack, seeing, **ENCODER)
    first.cancel()
    await asyncio.wait([first])
    gone.set()
    assert await asked == Reference(seeing).answer(picture(), "Hi")
    assert spare.encoder.encoded == 1


async def test_without_an_encoder_text_works_and_media_says_what_to_start(stack, seeing, monkeypatch):
    monkeypatch.setattr("commutator.dispatch.encoding.WAIT_FOR_WORKER_S", 0.05)
    await add(stack, seeing)
    assert (await stack.chat(max_tokens=2)).usage.completion_tokens == 2
    with pytest.raises(openai.InternalServerError, match="--disaggregation-mode encode"):
        await answer(stack, picture())


async def test_enormous_samples_do_not_spoil_the_prefix_that_others_share(stack, hearing):
    await add(stack, hearing, encodes=True)
    soundfile.write(loud := io.BytesIO(), np.full(16000, 1e30, np.float32), 16000, "FLOAT", format="WAV")
    await answer(stack, "x" * 64, loud.getvalue())
    assert await answer(stack, "x" * 64, sound()) == Reference(hearing).answer("x" * 64, sound())


async def test_a_file_that_encoders_die_of_is_not_sent_again(stack, seeing, monkeypatch):
    await add(stack, seeing, encodes=True)
    asked = []

    async def die(*arguments, lease):
        asked.append(arguments)
        raise engine_lost("Gone.")

    monkeypatch.setattr("commutator.dispatch.encoding.call_encoder", die)
    for cause in ("Gone", "refused for"):
        with pytest.raises(openai.InternalServerError, match=cause):
            await answer(stack, picture())
    assert len(asked) == 3

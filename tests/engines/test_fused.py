"""The Triton path against the plain one and transformers: on a GPU if there is one, else in Triton's interpreter."""

import asyncio
import json
import os
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from commutator.engines.registry import load_engine
from commutator.engines.torch import sampler as plain_sampler
from commutator.engines.torch.attention import CacheShape, KvCache, PagedBatch, Span
from commutator.engines.torch.fused import attention, sampler
from commutator.engines.torch.fused.batch import Batch, pack
from commutator.engines.torch.model import Piece
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import Sampling
from commutator.router.split import SplitMode
from tests.support.engines import outputs_of, request_for, spec_for, started, tokens_of
from tests.support.models import write_random_model
from tests.support.oracle import greedy_by_transformers, reference_model
from tests.support.stack import open_stack
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

ON_GPU = not os.environ.get("TRITON_INTERPRET")
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter cannot multiply matrices in bfloat16.
HALF = torch.bfloat16 if ON_GPU else torch.float16
INTERPRETER = threading.Lock()
TRITON = ("--kernels", "triton", "--max-sequences", 4)
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 10},
    "qwen2": {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},
    "qwen3": {"head_dim": 24, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}},
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}


@pytest.fixture(autouse=True)
def tamed_interpreter(monkeypatch):
    """It takes milliseconds for each program, and patches Triton for all threads while it runs one kernel."""
    run = GridExecutor.__call__

    def one_at_a_time(*arguments, **options):
        with INTERPRETER:
            return run(*arguments, **options)

    if not ON_GPU:
        monkeypatch.setattr(attention, "_PROGRAMS", 4)
        monkeypatch.setattr(GridExecutor, "__call__", one_at_a_time)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("m"), num_hidden_layers=1, num_key_value_heads=1)


def fused(folder, *arguments, dtype="float32", **fields):
    return spec_for("torch", folder, *TRITON, "--kv-cache-blocks", 32, *arguments, dtype=dtype, **fields)


def use_stand_in_graphs(paged):
    """Like a graph, they see only the tensors that they were given at first."""
    if not ON_GPU:
        paged.warm_up(4, graphs=False)
        paged.capture(4, lambda work: work)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "window", "dtype", "programs"),
    [
        (4, 4, 16, 16, None, torch.float32, 1),
        (7, 1, 24, 16, None, torch.float32, 16),
        (8, 2, 128, 16, None, HALF, 32),
        (6, 2, 32, 5, 70, torch.float32, 16),
    ],
)
def test_attention_equals_the_reference(monkeypatch, heads, kv_heads, size, block_size, window, dtype, programs):
    monkeypatch.setattr(attention, "_PROGRAMS", programs)
    torch.manual_seed(0)
    cache = KvCache(CacheShape(1, kv_heads, size), 200, block_size, dtype, DEVICE)
    cache.slots.fill_(torch.nan)
    free = torch.randperm(200).tolist()
    bounds = [(0, 1), (200, 201), (0, 40), (63, 64), (90, 131), (64, 65)]
    spans = [Span(start, end, [free.pop() for _ in range(-(-end // block_size))]) for start, end in bounds]

    def reference(spans):
        count = sum(span.end - span.start for span in spans)
        states = [torch.randn(count, number, size, device=DEVICE).to(dtype) for number in (heads, kv_heads, kv_heads)]
        return states[0], PagedBatch(spans, cache).attend(0, *states, 0.2, window).flatten(1)

    reference([Span(0, span.start, span.blocks) for span in spans if span.start])
    queries, expected = reference(spans)
    tile_tokens = attention.prefill_tile_tokens(heads // kv_heads)
    packed, shape = pack([Piece(span, [0] * (span.end - span.start), True) for span in spans], block_size, tile_tokens)
    batch = Batch.view(packed.to(DEVICE), shape, tile_tokens)
    found = attention.attend(
        queries, cache.slots[0], block_size, batch.tile_sets, batch.blocks, batch.positions, 0.2, window
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=max(1e-5, 4 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, torch.float32) for family in FAMILIES), ("qwen3", HALF)], ids=str
)
def test_logits_equal_transformers(tmp_path, family, dtype, graphs):
    reference = reference_model(write_random_model(tmp_path, family, **FAMILIES[family]))
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
    reference.save_pretrained(tmp_path)
    arguments = [] if graphs else ["--no-cuda-graphs"]
    paged = load_engine(fused(tmp_path, *arguments, dtype=str(dtype).removeprefix("torch."))).runner.model
    if graphs:
        use_stand_in_graphs(paged)
    paged.cache.slots.fill_(torch.nan)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (3, 18, 5)]

    def step(start, end):
        spans = [
            Span(len(prompt) + start if start else 0, len(prompt) + end, [n, n + 9]) for n, prompt in enumerate(prompts)
        ]
        pieces = [Piece(span, prompt[span.start : span.end], True) for span, prompt in zip(spans, prompts, strict=True)]
        return paged.forward(pieces).float().cpu()

    def by_transformers(dtype):
        model = reference_model(tmp_path).to(dtype)
        return torch.stack([model(torch.tensor([prompt])).logits[0, -2:].float() for prompt in prompts], 1).detach()

    expected = by_transformers(torch.float32)
    rounding = float((by_transformers(dtype) - expected).abs().max())
    torch.testing.assert_close(torch.stack([step(0, -1), step(-1, 0)]), expected, rtol=0, atol=2e-4 + 2 * rounding)


async def test_running_ahead_changes_no_answer(model):
    """Through chunked prefills, early stops, preemptions and a client that leaves."""
    reference, rng = reference_model(model), random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (3, 14, 15, 27, 12)]
    expected = [greedy_by_transformers(reference, prompt, 8) for prompt in prompts]
    requests = [request_for(prompt, 8) for prompt in prompts]
    requests[0] = request_for(prompts[0], 8, stopping={"stop_token_ids": (expected[0][3],)})
    del expected[0][expected[0].index(expected[0][3]) + 1 :]
    async with started(fused(model, "--max-step-tokens", 20, "--kv-cache-blocks", 4)) as engine:
        paged, carried = engine.runner.model, []
        use_stand_in_graphs(paged)
        forward = paged.forward
        paged.forward = lambda pieces, late: carried.append(late is not None) or forward(pieces, late)
        leaving = engine.generate(request_for([1, 2], 30))
        await anext(leaving)
        answers = asyncio.gather(*(tokens_of(engine, request) for request in requests))
        await anext(leaving)
        await leaving.aclose()
        assert await answers == expected
        assert engine.scheduler.preemptions > 0
        assert sum(carried) > len(carried) / 2
        await until(lambda: engine.scheduler.pool.free == 4)
        longer = prompts[3] + expected[3]
        assert await tokens_of(engine, request_for(longer, 2)) == greedy_by_transformers(reference, longer, 2)


async def test_options_that_need_the_past_give_what_the_plain_path_gives(model):
    prompt, schema = [5, 6, 7], request_for([5], 12, stopping={"eos_token_ids": (256,)})
    schema.json_schema = json.dumps({"enum": ["a", "b"]})
    requests = [
        request_for(prompt, 5, repetition_penalty=3.0, frequency_penalty=1.0, logprobs=2),
        request_for(prompt, 6, logit_bias={9: 100.0}, stopping={"stop_token_ids": (9,), "min_tokens": 3}),
        schema,
    ]
    results = []
    for spec in (spec_for("torch", model, dtype="float32"), fused(model)):
        async with started(spec) as engine:
            results.append(await asyncio.gather(*(outputs_of(engine, request) for request in requests)))
            assert len(await tokens_of(engine, requests[1])) == 4
    plain, ours = ([[output.token_ids for output in outputs] for outputs in result] for result in results)
    assert ours == plain
    plain, ours = (result[0][-1].logprobs[0] for result in results)
    assert (ours.chosen, dict(ours.top)) == (
        pytest.approx(plain.chosen, abs=1e-3),
        pytest.approx(dict(plain.top), abs=1e-3),
    )


def test_a_batch_is_truncated_as_each_row_would_be():
    rng = random.Random(0)
    for top_k in ([None, -1, 1, 7, 999], [3, 20]):
        options = [
            Sampling(
                top_k=rng.choice(top_k),
                top_p=rng.choice([None, 0.0, 0.5, 0.9, 1.0]),
                min_p=rng.choice([None, 0.1, 1.0]),
            )
            for _ in range(100)
        ]
        expected = 3 * torch.randn(100, 300, generator=torch.Generator().manual_seed(0))
        sampler.truncate(found := expected.to(DEVICE, copy=True), options)
        for row, one in zip(expected, options, strict=True):
            plain_sampler._truncate(row, one)
        assert torch.equal(found.cpu(), expected)


def test_draws_follow_the_softmax_and_depend_on_seed_and_position_alone():
    def draw(seeds):
        jobs = [
            SimpleNamespace(request=request_for([0], 9, temperature=2.0), seed=seed, grammar=None) for seed in seeds
        ]
        logits = (2 * torch.tensor([0.6, 0.3, 0.1, 0.0]).log()).repeat(len(jobs), 1).to(DEVICE)
        return [sample.token_id for sample in sampler.choose(logits, jobs, [1] * len(jobs)).samples(jobs)]

    drawn = draw(range(400))
    assert {token: count / 400 for token, count in Counter(drawn).items()} == pytest.approx(
        {0: 0.6, 1: 0.3, 2: 0.1}, abs=0.06
    )
    assert draw(range(20, 0, -1)) == drawn[20:0:-1]


async def test_split_equals_unsplit(model):
    async with open_stack(split=SplitMode.ALWAYS) as stack:

        async def answer(salt):
            options = {
                "prompt": "a short prompt of a block",
                "max_tokens": 3,
                "temperature": 0,
                "extra_body": {"cache_salt": salt},
            }
            return (await stack.client.completions.create(model="m", **options)).choices[0].text

        decode = stack.activities[await stack.add_worker(fused(model, role="decode"))]
        unsplit = await answer("a")
        await stack.add_worker(fused(model, role="prefill"))
        assert (await answer("b"), decode.prompt_tokens["transfer"]) == (unsplit, 24)


def test_other_models_are_refused(tmp_path):
    with pytest.raises(SetupError, match="Leave it out for this model"):
        load_engine(fused(write_random_model(tmp_path, "gpt2")))

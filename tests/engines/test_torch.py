import asyncio
import json
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from commutator.engines.registry import load_engine, prepare_engine
from commutator.engines.torch.attention import Span
from commutator.engines.torch.model import Piece
from commutator.engines.torch.sampler import _truncate, sample
from commutator.engines.torch.support import MODEL_TYPES
from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import Sampling
from tests.support.engines import outputs_of, request_for, spec_for, started, tokens_of
from tests.support.models import write_random_model, write_tiny_folder
from tests.support.oracle import assert_equal_to_transformers, greedy_by_transformers, reference_model
from tests.support.waiting import until

LENGTHS = (1, 2, 5, 15, 16, 17, 24, 31, 32, 33, 47, 50, 64, 90, 130, 200)
PROMPT = list(b"The quick brown fox jumps over the lazy dog")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = [
    ("llama", {}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}, "attention_bias": True}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}, "num_key_value_heads": 1}),
    ("mistral", {"sliding_window": 20}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}),
    ("granite", {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("opt", {}),
    ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Granite, because it scales both its embeddings and its logits."""
    return write_random_model(tmp_path_factory.mktemp("m"), "granite", embedding_multiplier=3.0, logits_scaling=2.0)


@pytest.fixture
async def engine(model):
    async with started(spec_for("torch", model)) as engine:
        yield engine


def test_every_accepted_family_is_tested():
    assert {family for family, _ in FAMILIES} == set(MODEL_TYPES)


@pytest.mark.parametrize(("family", "options"), FAMILIES)
async def test_greedy_output_equals_transformers(tmp_path, family, options):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in LENGTHS]
    source = ModelSource.find(str(write_random_model(tmp_path, family, **options)))
    await assert_equal_to_transformers(source, prompts, 24)


async def test_unwritten_cache_memory_is_never_read(engine, model):
    engine.runner.model.cache.slots.fill_(torch.nan)
    prompts = [PROMPT[:length] for length in (3, 18, 40)]
    answers = await asyncio.gather(*(tokens_of(engine, request_for(prompt, 8)) for prompt in prompts))
    assert answers == [greedy_by_transformers(reference_model(model), prompt, 8) for prompt in prompts]


async def test_logprobs_are_the_models_own(engine, model):
    outputs = await outputs_of(engine, request_for(PROMPT, 4, logprobs=3, temperature=1.7, seed=1))
    tokens = [output.token_ids[0] for output in outputs]
    with torch.no_grad():
        expected = reference_model(model)(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    for row, token, output in zip(expected, tokens, outputs, strict=False):
        assert output.logprobs[0].chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert [token for token, _ in output.logprobs[0].top] == row.topk(3).indices.tolist()


async def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_when_resumed(engine):
    options = {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.5}
    alone = await tokens_of(engine, request_for(PROMPT, 30, seed=7, **options))
    batch = await asyncio.gather(
        *(tokens_of(engine, request_for(PROMPT, 30, seed=s, **options)) for s in (-5, 7, None))
    )
    assert batch[1] == alone
    assert len(set(map(tuple, batch))) == 3
    assert await tokens_of(engine, request_for(PROMPT, 30, seed=7, generated=alone[:12], **options)) == alone[12:]


async def test_repetition_penalty_equals_transformers(engine, model):
    expected = greedy_by_transformers(reference_model(model), PROMPT, 40, repetition_penalty=1.8)
    assert await tokens_of(engine, request_for(PROMPT, 40, repetition_penalty=1.8)) == expected
    assert await tokens_of(engine, request_for(PROMPT, 40)) != expected


@pytest.mark.parametrize(
    ("stopping", "length", "reason"),
    [
        ({"eos_token_ids": (9,)}, 1, "stop"),
        ({"eos_token_ids": (9,), "min_tokens": 3}, 4, "stop"),
        ({"eos_token_ids": (9,), "ignore_eos": True}, 6, "length"),
        ({"stop_token_ids": (9,), "ignore_eos": True}, 1, "stop"),
    ],
)
async def test_stopping(engine, stopping, length, reason):
    outputs = await outputs_of(engine, request_for(PROMPT, 6, stopping=stopping, logit_bias={9: 100}))
    assert [output.finish_reason for output in outputs] == [None] * (length - 1) + [reason]
    assert outputs[-1].token_ids == [9]


def job_with(prompt, generated=(), seed=0, **sampling):
    request = request_for(prompt, 99, **sampling)
    tokens = [*prompt, *generated]
    return SimpleNamespace(
        request=request, tokens=tokens, generated_count=len(generated), seed=seed, ending_ids=(), grammar=None
    )


@pytest.mark.parametrize(
    ("sampling", "winner"),
    [({}, 1), ({"presence_penalty": 0.3}, 1), ({"frequency_penalty": 0.3}, 0), ({"presence_penalty": 0.6}, 0)],
)
def test_presence_and_frequency_count_generated_tokens_only(sampling, winner):
    (result,) = sample(torch.tensor([[1.0, 1.5, 0.9]]), [job_with([0], [1, 1], **sampling)])
    assert result.token_id == winner


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([0.0, 1.0, 2.0, -1.0])
    jobs = [job_with([0], seed=seed, temperature=2.0) for seed in range(4000)]
    counts = Counter(result.token_id for result in sample(logits.repeat(4000, 1), jobs))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.025)


@pytest.mark.parametrize("spread", [0.3, 5.0])
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(7, 1, 0), (0, 0.8, 0), (0, 1, 0.4), (50, 0.9, 0.1), (0, 0, 0)])
def test_truncation_keeps_the_tokens_that_transformers_keeps(spread, top_k, top_p, min_p):
    row = torch.randn(3000, generator=torch.Generator().manual_seed(0)) * spread
    expected = row[None].clone()
    for warper in (TopKLogitsWarper(top_k or 3000), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        expected = warper(None, expected)
    _truncate(row, Sampling(top_k=top_k, top_p=top_p, min_p=min_p))
    assert torch.equal(row, expected[0])


def test_embeddings_stand_in_for_ids_across_chunks(model):
    paged = load_engine(spec_for("torch", model)).runner.model
    expected = paged.forward([Piece(Span(0, 20, [0, 1]), PROMPT[:20], True)])
    embeddings = [(5, reference_model(model).get_input_embeddings().weight[PROMPT[5:15]].detach())]
    masked = PROMPT[:5] + [0] * 10 + PROMPT[15:20]
    paged.forward([Piece(Span(0, 8, [2, 3]), masked[:8], False, embeddings)])
    pieces = [Piece(Span(0, 3, [4]), [1, 2, 3], False), Piece(Span(8, 20, [2, 3]), masked[8:], True, embeddings)]
    torch.testing.assert_close(paged.forward(pieces), expected, atol=1e-4, rtol=1e-4)


async def test_the_event_loop_runs_during_a_step(engine, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    forward = engine.runner.model.forward
    monkeypatch.setattr(engine.runner.model, "forward", lambda p: (entered.set(), release.wait(20), forward(p))[2])
    answer = asyncio.create_task(tokens_of(engine, request_for(PROMPT, 2)))
    await until(entered.is_set)
    assert not answer.done()
    release.set()
    assert len(await answer) == 2


async def test_bfloat16_is_close_to_float32(engine, model):
    async with started(spec_for("torch", model, dtype="bfloat16")) as half:
        results = [await outputs_of(each, request_for(PROMPT, 1, logprobs=0)) for each in (engine, half)]
    assert results[1][0].logprobs[0].chosen == pytest.approx(results[0][0].logprobs[0].chosen, abs=0.3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma2"}, "'gemma2'"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantized \(awq\)"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own model code"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(SetupError, match=f"{message}.*out=vllm"):
        prepare_engine(spec_for("torch", write_tiny_folder(tmp_path, **config)))


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(tmp_path):
    folder = write_tiny_folder(tmp_path, hidden_size=32768, intermediate_size=1 << 20, num_hidden_layers=64)
    with pytest.raises(SetupError, match=r"does not fit.*out=vllm"):
        load_engine(spec_for("torch", folder))


def test_a_config_that_transformers_rejects_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot use .*config\.json"):
        load_engine(spec_for("torch", write_tiny_folder(tmp_path, num_attention_heads="9")))


def test_missing_weights_are_refused(tmp_path):
    file = write_random_model(tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "layers.1" not in name}, file)
    with pytest.raises(SetupError, match=r"lack 9 tensors, such as model\.layers\.1"):
        load_engine(spec_for("torch", tmp_path))
    file.unlink()
    with pytest.raises(SetupError, match="has no weights"):
        prepare_engine(spec_for("torch", tmp_path))


def test_a_missing_extra_gives_the_install_command(tiny, monkeypatch):
    monkeypatch.setattr("commutator.engines.torch.support.find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r'pip install "\.\[torch\]"'):
        prepare_engine(spec_for("torch", tiny))


async def test_structured_output_resumes_inside_its_schema(tmp_path):
    schema = '{"type": "array", "items": {"enum": ["é", 7, null]}, "minItems": 6, "maxItems": 6}'

    def request(generated=()):
        plain = request_for(
            [1, 2], 80, generated=generated, stopping={"eos_token_ids": (256,)}, temperature=1.0, seed=1
        )
        return replace(plain, json_schema=schema)

    async with started(spec_for("torch", write_random_model(tmp_path))) as engine:
        whole = await tokens_of(engine, request())
        assert len(json.loads(bytes(whole[:-1]))) == 6
        assert await tokens_of(engine, request(whole[:5])) == whole[5:]

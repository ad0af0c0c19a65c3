"""Drafts change no answer, whether they are right, wrong or right in part."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from tests.support.engines import outputs_of, request_for, spec_for, started, tokens_of
from tests.support.families import FAMILIES
from tests.support.models import write_random_model
from tests.support.waiting import until

FLAGS = ("--kernels", "cpu", "--kv-cache-blocks", 14)


class Oracle:
    """Stands in for the speculator, whose choices depend on the clock. It knows the answers, and errs now and then."""

    def __init__(self, texts):
        self.texts, self.rng, self.drafted, self.steps = texts, random.Random(0), 0, 0

    def observe(self, step, seconds):
        self.drafted += sum(len(chunk.draft) for chunk in step.chunks)
        self.steps += 1

    def propose(self, sequences, decoding):
        return [self.draft(list(tokens)) for _, tokens in sequences]

    def draft(self, tokens):
        text = next(text for text in self.texts if text[: len(tokens)] == tokens)
        right = (text[len(tokens) :] + [0] * 9)[: self.rng.randrange(9)]
        return tuple(token if self.rng.random() < 0.85 else 1 for token in right)


@pytest.mark.parametrize("name", ["llama", "phi4", "gpt_oss"])
async def test_drafts_change_no_token_logprob_or_ending(tmp_path, name):
    write_random_model(tmp_path, FAMILIES[name][0], **FAMILIES[name][1])
    options = [
        {"logprobs": 2},
        {"temperature": 1.0, "seed": 1, "top_p": 0.9},
        {"temperature": 0.7, "seed": 2, "frequency_penalty": 1.0, "repetition_penalty": 1.5},
        {"logit_bias": {9: 100.0}, "stopping": {"stop_token_ids": (9,), "min_tokens": 11}},
    ]
    prompts = [random.Random(number).choices(range(256), k=30) for number in range(len(options))]
    requests = [request_for(prompt, 50, **one) for prompt, one in zip(prompts, options, strict=True)]

    async def answers(engine):
        streams = await asyncio.gather(*(outputs_of(engine, request) for request in requests))
        return [[replace(output, cached_tokens=None) for output in outputs] for outputs in streams]

    async with started(spec_for("torch", tmp_path, *FLAGS, "--no-speculation", dtype="bfloat16")) as engine:
        assert engine.speculator is None
        expected = await answers(engine)
        texts = [p + [one.token_ids[0] for one in outputs] for p, outputs in zip(prompts, expected, strict=True)]
        next_turn = await tokens_of(engine, request_for(texts[0], 5))
    async with started(spec_for("torch", tmp_path, *FLAGS, dtype="bfloat16")) as engine:
        own, engine.speculator = engine.speculator, Oracle([texts[0] + next_turn, *texts])
        assert await answers(engine) == expected
        engine.speculator.steps = 0
        assert await tokens_of(engine, requests[0]) == texts[0][30:]
        assert engine.speculator.steps < 30 < engine.speculator.drafted
        # The blocks that drafts filled serve the next turn.
        outputs = await outputs_of(engine, request_for(texts[0], 5))
        assert (outputs[0].cached_tokens, [one.token_ids[0] for one in outputs]) == (64, next_turn)
        engine.speculator = own
        assert await answers(engine) == expected
        await until(lambda: engine.scheduler.pool.free == 14)

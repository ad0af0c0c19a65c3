"""Checks the built-in engine against transformers' `generate`."""

import asyncio
from contextlib import aclosing

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from tests.support.engines import outputs_of, request_for, spec_for, started, tokens_of
from tests.support.waiting import until


def reference_model(folder):
    """Only its plain attention applies soft-capping."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def greedy_by_transformers(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    model.generation_config.eos_token_id = None
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options)
    return output[0, len(prompt) :].tolist()


async def assert_equal_to_transformers(source, prompts, count):
    """Alone, after a prefix hit, in one batch, through preemptions and split. `prompts` go from short to long."""
    reference = reference_model(source.folder)
    expected = [greedy_by_transformers(reference, prompt, count) for prompt in prompts]

    async def all_at_once(engine):
        return await asyncio.gather(*(tokens_of(engine, request_for(p, count, salt="batch")) for p in prompts))

    # The step is shorter than the long prompts, so they are prefilled in chunks beside others' decoding.
    async with started(spec_for("torch", source, "--max-step-tokens", 48, dtype="float32")) as engine:
        longest = prompts[-1]
        for cached_tokens in (0, (len(longest) - 1) // 16 * 16):
            outputs = await outputs_of(engine, request_for(longest, count))
            assert outputs[0].cached_tokens == cached_tokens
            assert [output.token_ids[0] for output in outputs] == expected[-1]

        # A prefix that was written by decoding, as in a conversation's next turn.
        follow_up = longest + expected[-1] + prompts[2]
        outputs = await outputs_of(engine, request_for(follow_up, count))
        assert outputs[0].cached_tokens == (len(longest) + count - 1) // 16 * 16
        assert [output.token_ids[0] for output in outputs] == greedy_by_transformers(reference, follow_up, count)

        assert await all_at_once(engine) == expected
        assert engine.scheduler.preemptions == 0

    blocks = (len(longest) + count) // 16 + 6
    async with started(spec_for("torch", source, "--kv-cache-blocks", blocks, dtype="float32")) as engine:
        assert await all_at_once(engine) == expected
        assert engine.scheduler.preemptions > 0
        await until(lambda: engine.scheduler.pool.free == blocks)

        async with started(spec_for("torch", source, "--kv-cache-blocks", blocks, dtype="float32")) as prefill:
            request = request_for(longest, count, salt="split")
            async with aclosing(prefill.generate(replace(request, prefill_only=True))) as lending:
                outputs = await outputs_of(engine, replace(request, handoff=(await anext(lending)).handoff))
            await prefill.close()
        assert outputs[0].received_tokens == len(longest) - 1
        assert [output.token_ids[0] for output in outputs] == expected[-1]

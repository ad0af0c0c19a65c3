"""The built-in engine's tokens/s against transformers' continuous batching: same model, prompts and threads.

The two take turns. Every round has new prompts, so neither gains from a prefix cache. Time includes prefill.
"""

import argparse
import asyncio
import random
import statistics
import time

import torch
import transformers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from commutator.engines.registry import load_engine, prepare_engine
from commutator.engines.spec import EngineSpec
from commutator.model.source import ModelSource
from commutator.protocol.messages import Sampling, Stopping, TokenRequest, pack_tokens
from commutator.worker.kv_publisher import KvPublisher


async def run_ours(engine, prompts, new_tokens):
    async def answer(prompt):
        request = TokenRequest("bench", pack_tokens(prompt), Stopping(new_tokens), Sampling(temperature=0))
        return [token async for output in engine.generate(request) for token in output.token_ids]

    return await asyncio.gather(*map(answer, prompts))


def run_transformers(model, prompts, new_tokens):
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(max_memory_percent=0.1, max_batch_tokens=512),
        # Its cache and its thread are kept between rounds, as ours are.
        persistent_manager=True,
    )
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


async def main(options):
    spec = EngineSpec("torch", "bench", source=ModelSource.find(options.model), dtype=options.dtype)
    prepare_engine(spec)
    engine = load_engine(spec)
    running = asyncio.create_task(engine.run(KvPublisher()))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(spec.source.folder, dtype=options.dtype).to(device).eval()
    print(f"{options.model}, {options.dtype}, {device}, {torch.get_num_threads()} threads, batch {options.batch}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")

    rng = random.Random(0)
    ours, theirs = [], []
    for number in range(options.rounds + 1):
        prompts = [rng.choices(range(100, spec.folder.vocab_size), k=rng.randint(16, 96)) for _ in range(options.batch)]
        started = time.perf_counter()
        our_answers = await run_ours(engine, prompts, options.new_tokens)
        between = time.perf_counter()
        their_answers = run_transformers(model, prompts, options.new_tokens)
        ended = time.perf_counter()
        assert {len(answer) for answer in our_answers + their_answers} == {options.new_tokens}
        if number > 0:  # The first round warms both up.
            ours.append(options.batch * options.new_tokens / (between - started))
            theirs.append(options.batch * options.new_tokens / (ended - between))
            equal = sum(one == other for one, other in zip(our_answers, their_answers, strict=True))
            print(f"round {number}: {ours[-1]:.1f} against {theirs[-1]:.1f} tokens/s; {equal} answers are equal")
    running.cancel()
    model.destroy_cached_continuous_batching_manager()
    our_median, their_median = statistics.median(ours), statistics.median(theirs)
    print(f"medians: commutator {our_median:.1f}, transformers {their_median:.1f} tokens/s")
    print(f"ratio: {our_median / their_median:.2f} (the target is at least 1)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))

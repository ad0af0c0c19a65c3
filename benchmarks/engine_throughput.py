"""The built-in engine's tokens/s against transformers' continuous batching: same model, prompts and threads.

Plain `generate` on a padded batch runs beside them. All take turns, and every round has new prompts, so none gains
from a prefix cache. Time includes prefill.
"""

import argparse
import asyncio
import random
import statistics
import time
from functools import partial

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


async def run_continuous_batching(model, prompts, new_tokens):
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        # Faster on a CPU than its defaults.
        ContinuousBatchingConfig(page_size=16, max_batch_tokens=512, max_memory_percent=0.1),
    )
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


async def run_generate(model, prompts, new_tokens):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    config = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    return model.generate(ids, config, attention_mask=ids != 0)[:, width:].tolist()


async def main(options):
    spec = EngineSpec("torch", "bench", source=ModelSource.find(options.model), dtype=options.dtype)
    prepare_engine(spec)
    engine = load_engine(spec)
    running = asyncio.create_task(engine.run(KvPublisher()))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(spec.source.folder, dtype=options.dtype).to(device).eval()
    print(f"{options.model}, {options.dtype}, {device}, {torch.get_num_threads()} threads, batch {options.batch}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")

    runners = {
        "commutator": partial(run_ours, engine),
        "continuous batching": partial(run_continuous_batching, model),
        "generate": partial(run_generate, model),
    }
    rates = {name: [] for name in runners}
    rng = random.Random(0)
    for number in range(options.rounds + 1):
        prompts = [rng.choices(range(100, spec.folder.vocab_size), k=rng.randint(16, 96)) for _ in range(options.batch)]
        ours = None
        for name, run in runners.items():
            started = time.perf_counter()
            answers = await run(prompts, options.new_tokens)
            rate = options.batch * options.new_tokens / (time.perf_counter() - started)
            assert {len(answer) for answer in answers} == {options.new_tokens}
            ours = ours or answers
            if number > 0:  # The first round warms them up.
                rates[name].append(rate)
                equal = sum(one == other for one, other in zip(ours, answers, strict=True))
                print(f"round {number}: {name:20} {rate:6.1f} tokens/s, {equal} answers equal to ours")
    running.cancel()
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, rate in medians.items():
        print(f"median:  {name:20} {rate:6.1f} tokens/s, ours is {medians['commutator'] / rate:.2f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))

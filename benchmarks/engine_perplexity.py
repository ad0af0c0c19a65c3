"""The built-in engine's perplexity against llama-perplexity's, on the same GGUF file and the same tokens.

The text is cut into chunks of 512 tokens. Each is computed from an empty cache, and its second half is scored.
The exit status is 1 if a format is more than 1% off, or does not load. Where llama.cpp is worse by more than that, it
runs again on the same weights widened to F16, and that figure decides.
"""

import argparse
import json
import math
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from deployments import OPENER, apart, print_table
from llamacpp import THREADS, llama_server, output_of, program
from model_files import SMOLLM2, download, gpt2
from prose import Prose

from commutator.engines.registry import load_engine, prepare_engine
from commutator.engines.spec import EngineSpec, positive_int
from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError

# `int8` is ours alone: the folder, quantized as it loads. It is compared with llama.cpp's Q8_0.
FORMATS = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "int8"]
CHUNK = 512
FIRST_SCORED = CHUNK // 2
TOLERANCE = 0.01


@cache
def their_perplexity(gguf, text, chunks):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text").write_text(text)
        sizes = ["--ctx-size", CHUNK, "--batch-size", CHUNK, "--chunks", chunks, "--threads", THREADS]
        output = output_of(program("llama-perplexity"), "--model", gguf, "--file", Path(scratch, "text"), *sizes)
    # It prints the perplexity so far after each chunk.
    return float(re.search(rf"\[{chunks}\]([\d.]+),", output)[1])


def widened_perplexity(gguf, text, chunks):
    """Of the same weights as F16, with which llama.cpp does not round its activations to 8 bits."""
    with tempfile.TemporaryDirectory() as scratch:
        output_of(program("llama-quantize"), "--allow-requantize", gguf, wide := Path(scratch, "wide.gguf"), "F16")
        return their_perplexity(wide, text, chunks)


def token_chunks(gguf, text, chunks):
    """llama.cpp's own tokens, so that only the arithmetic can differ."""
    with llama_server(gguf, "--ctx-size", CHUNK, "--no-warmup") as server:

        def tokenize(content):
            body = json.dumps({"content": content, "add_special": True, "parse_special": False}).encode()
            with OPENER.open(f"http://127.0.0.1:{server.port}/tokenize", body) as response:
                return json.load(response)["tokens"]

        tokens, start = tokenize(text), tokenize("")
    # If the model has a start token, it takes the place of each chunk's first.
    return [start + tokens[at + len(start) : at + CHUNK] for at in range(0, chunks * CHUNK, CHUNK)]


def our_perplexity(path, arguments, chunks):
    # Imported here so that each format's engine lives and ends in a process of its own.
    import torch

    from commutator.engines.torch import batch

    arguments = ("--device", "cpu", "--max-step-tokens", str(CHUNK), *arguments)
    spec = EngineSpec("torch", "bench", source=ModelSource.find(str(path)), arguments=arguments)
    model = load_engine(prepare_engine(spec)).runner.model
    blocks = list(range(math.ceil(CHUNK / spec.block_size)))
    losses = []
    with torch.inference_mode():
        for tokens in chunks:
            logits = model.forward([batch.SequenceInput(batch.Span(0, CHUNK, blocks), tokens, CHUNK - FIRST_SCORED)])
            # The last token's logits predict what lies past the chunk.
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[FIRST_SCORED + 1 :])))
    return torch.stack(losses).mean().exp().item()


def compare(model, formats, flags):
    """Yields a row of the table for each format, and whether it is within the tolerance."""
    # A word is at least one token, and llama-perplexity wants two chunks' worth.
    text = Prose().take(max(2, flags.chunks) * CHUNK)
    chunks = token_chunks(model.gguf("BF16"), text, flags.chunks)
    for name in formats:
        gguf = model.gguf("Q8_0" if name == "int8" else name)
        theirs = their_perplexity(gguf, text, flags.chunks)
        path, arguments = (model.folder, ["--quantization", "int8"]) if name == "int8" else (gguf, [])
        try:
            ours = apart(our_perplexity, path, arguments, chunks)
        except SetupError as error:
            print(error, file=sys.stderr)
            ours = math.nan
        print(f"{model.name}, {name}: ours {ours:.4f}; llama.cpp {theirs:.4f}", flush=True)
        rows = [("int8, against Q8_0" if name == "int8" else name, theirs)]
        if ours < theirs * (1 - TOLERANCE):
            rows.append((f"{name}, widened for llama.cpp", widened_perplexity(gguf, text, flags.chunks)))
        close = abs(ours / rows[-1][1] - 1) <= TOLERANCE
        for label, theirs in rows:
            yield [model.name, label, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"], close


def choose_models(flags):
    if flags.model:
        return [(download(flags.model), flags.format)]
    if smollm2 := download(SMOLLM2):
        # K-quants need rows of a multiple of 256 weights. GPT-2's have 768, and most of SmolLM2's have 576.
        return [(smollm2, flags.format), *([(gpt2(), ["Q4_K_M"])] if "Q4_K_M" in flags.format else [])]
    print("Using GPT-2 for every format instead.")
    return [(gpt2(), flags.format)]


def main(flags):
    chosen = choose_models(flags)
    if not all(model for model, _ in chosen):
        raise SystemExit("Perplexity needs real weights. Name a model with --model.")
    print(f"{flags.chunks} chunks, {flags.chunks * (CHUNK - FIRST_SCORED - 1):,} scored tokens")
    compared = [each for model, formats in chosen for each in compare(model, formats, flags)]
    print_table(["Perplexity", "Format", "ours", "llama.cpp", "Difference"], [row for row, _ in compared])
    if not all(close for _, close in compared):
        raise SystemExit(f"Not every format is within {TOLERANCE:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face id or a folder (default: SmolLM2, and GPT-2 for Q4_K_M)")
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--chunks", type=positive_int, default=4)
    main(parser.parse_args())

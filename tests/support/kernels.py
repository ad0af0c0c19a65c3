import os

import torch

from commutator.engines.registry import load_engine
from commutator.engines.torch.batch import SequenceInput, Span
from tests.support.engines import spec_for

ON_GPU = not os.environ.get("TRITON_INTERPRET")
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
PROMPT = list(b"Pack my box with five dozen liquor jugs.")


def spoil(cache):
    """Whatever reads a slot that was never written then gives NaN."""
    for half in (cache.keys, cache.values):
        half.fill_(torch.nan)


def load_model(source, *arguments, **fields):
    spec = spec_for("torch", source, "--kv-cache-blocks", 64, "--max-sequences", 4, *arguments, **fields)
    model = load_engine(spec).runner.model
    spoil(model.cache)
    return model


def prompt_logits(source, *arguments, prompt=PROMPT, **fields):
    """After each token of the prompt. The last one is decoded in a step of its own."""
    model, blocks, last = load_model(source, *arguments, **fields), [5, 2, 9], len(prompt) - 1
    long = len(prompt) > (getattr(model.architecture.rotary, "short_tokens", None) or len(prompt))
    pieces = [
        SequenceInput(Span(a, b, blocks), prompt[a:b], b - a, long=long) for a, b in ((0, last), (last, last + 1))
    ]
    return torch.cat([model.forward([piece]).float().cpu() for piece in pieces])

"""Models from Hugging Face: distilgpt2, which tests can count on, and those whose download is sometimes refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from tokenizers import Tokenizer, pre_tokenizers

from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError

DISTILGPT2 = "distilbert/distilgpt2"
CHATML = (
    "{% for message in messages %}"
    "{% if loop.first and message['role'] != 'system' %}"
    "{{ '<|im_start|>system\nBe helpful.<|im_end|>\n' }}"
    "{% endif %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
IM_START, IM_END = 50257, 50258


class DownloadRefused(pytest.skip.Exception):
    """The one skip that stays a skip in CI."""


def download_or_skip(model, *, weights=False):
    __tracebackhide__ = True
    try:
        source = ModelSource.find(model)
        if weights:
            source.fetch_weights()
    except SetupError as error:
        refused = isinstance(error.__cause__, HfHubHTTPError | LocalEntryNotFoundError | OfflineModeIsEnabled)
        # When the Hub refuses to list the files, its client may settle for the small ones that it has.
        if not refused and "has no weights" not in str(error):
            raise
        raise DownloadRefused(f"needs {model}, whose download was refused. {str(error).splitlines()[0]}") from error
    return source


def write_chat_folder(path, *, weights=False):
    """distilgpt2, laid out as a chat model: a template, two tokens that mark turns, and 2,048 positions."""
    source = ModelSource.find(DISTILGPT2)
    original = Path(source.folder)
    path.mkdir(parents=True, exist_ok=True)
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(original / name, path / name)

    markers = ["<|im_start|>", "<|im_end|>"]
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    # As in SmolLM2, the file splits digits and transformers' class does not, so tests can tell which was followed.
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.save(str(path / "tokenizer.json"))

    ids = {"bos_token_id": IM_START, "eos_token_id": IM_END}
    sizes = {"vocab_size": IM_END + 1, "n_positions": 2048, "n_ctx": 2048}
    added = {number: token.__getstate__() for number, token in tokenizer.get_added_tokens_decoder().items()}
    for name, content in {
        "config.json": json.loads((original / "config.json").read_text()) | ids | sizes,
        "generation_config.json": ids,
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "added_tokens_decoder": dict(sorted(added.items())),
            "bos_token": markers[0],
            "eos_token": markers[1],
            "chat_template": CHATML,
        },
    }.items():
        (path / name).write_text(json.dumps(content))

    if weights:
        source.fetch_weights()
        tensors = safetensors.numpy.load_file(original / "model.safetensors")
        words, places = tensors["transformer.wte.weight"], tensors["transformer.wpe.weight"]
        # The markers get the average word, which the model is unlikely to write. Positions start again at 1,024.
        tensors["transformer.wte.weight"] = np.vstack([words, *[words.mean(axis=0)] * len(markers)])
        tensors["transformer.wpe.weight"] = np.vstack([places, places])
        safetensors.numpy.save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path

"""The models that the engine's benchmarks run, as folders and as GGUF files. Each is made once and kept."""

import json
import math
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import llamacpp
from deployments import PEERS, apart
from safetensors import safe_open
from tokenizers import Tokenizer, decoders, models, normalizers

from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError

HOME = PEERS / "models"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
LLAMA_1B_SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path

    def gguf(self, kind):
        path = HOME / f"{self.name}-{kind}.gguf"
        if not path.exists():
            source = None if kind in ("F16", "BF16") else self.gguf("BF16")
            with _writing(path) as partial:
                if source:
                    llamacpp.quantize(source, partial, kind)
                else:
                    llamacpp.convert(self.folder, partial, kind)
        return path

    def parameters(self):
        with safe_open(self.folder / "model.safetensors", "numpy") as file:
            names = file.keys()
            return sum(math.prod(file.get_slice(name).get_shape()) for name in names)

    def kv_values_per_token(self):
        config = json.loads((self.folder / "config.json").read_text())
        head_size = config["hidden_size"] // config["num_attention_heads"]
        return 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size


def download(name):
    """A Hugging Face id or a folder. None if it cannot be had."""
    try:
        source = ModelSource.find(name)
        source.fetch_weights()
    except SetupError as error:
        print(str(error).splitlines()[0])
        return None
    return Model(Path(name).name, Path(source.folder))


def gpt2():
    """Saved anew, because its checkpoint also holds attention masks, which llama.cpp's converter refuses."""
    model = Model("gpt2", HOME / "gpt2")
    if not model.folder.exists():
        if not (original := download("openai-community/gpt2")):
            return None
        with _writing(model.folder) as partial:
            apart(_save_anew, original.folder, partial)
    return model


def random_model(name, shape):
    model = Model(f"{name}-random", HOME / f"{name}-random")
    if not model.folder.exists():
        with _writing(model.folder) as partial:
            apart(_write_weights, partial, shape)
            _write_tokenizer(partial, shape["vocab_size"])
    return model


@contextmanager
def _writing(path):
    """An interrupted run leaves nothing that the next would take for whole."""
    print(f"Making {path.name}.", flush=True)
    partial = HOME / "partial" / path.name
    partial.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(path)


def _save_anew(original, folder):
    import transformers

    transformers.logging.disable_progress_bar()
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained(original).save_pretrained(folder)


def _write_weights(folder, shape):
    # Imported here so that the process that measures never holds them.
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _write_tokenizer(folder, size):
    """Made-up words in the layout of Llama 2's tokenizer, which llama.cpp converts without having to recognize it."""
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    tokens += [f"▁w{number}" for number in range(len(tokens), size)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

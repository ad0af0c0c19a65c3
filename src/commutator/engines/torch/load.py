"""Builds the built-in engine from a model's folder."""

import argparse
import os
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from commutator.engines.batching import BatchingEngine, Job, Runner, fit_context
from commutator.engines.spec import EngineSpec
from commutator.engines.torch.attention import IMPLEMENTATION, CacheShape, KvCache
from commutator.engines.torch.devices import choose_device, choose_dtype
from commutator.engines.torch.embedding import EmbeddingEngine
from commutator.engines.torch.grammar import Grammars
from commutator.engines.torch.memory import MAX_HOST_CACHE_BYTES, MemoryPlan, host_memory_bytes
from commutator.engines.torch.model import PagedModel
from commutator.engines.torch.packed_linear import pack_linear_layers
from commutator.engines.torch.runner import TorchRunner
from commutator.engines.torch.support import parse_options
from commutator.protocol.engine import TokenEngine
from commutator.protocol.errors import SetupError
from commutator.scheduling.scheduler import Scheduler

# On a CPU a longer step gains no speed, and stalls the streams that are decoding.
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite")
_RUNTIME_BYTES = 768 << 20
_GRAPH_BYTES = 512 << 20
# A layer's widest activations, as a multiple of the hidden size.
_ACTIVATION_WIDTHS = 24


def load(spec: EngineSpec) -> TokenEngine:
    options = parse_options(spec)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    device = choose_device(options.device)
    options.max_step_tokens = options.max_step_tokens or _STEP_TOKENS[device.type]
    if spec.folder.embeds:
        return EmbeddingEngine(spec, device, choose_dtype(spec.dtype, None, device))
    config, parameters = _read_config(spec)
    dtype = choose_dtype(spec.dtype, config, device)
    fused = options.kernels == "triton"
    if fused:
        _check_fusable(config, device)
    heads = config.num_attention_heads
    shape = CacheShape(
        config.num_hidden_layers,
        getattr(config, "num_key_value_heads", None) or heads,
        getattr(config, "head_dim", None) or config.hidden_size // heads,
    )
    context_length = spec.folder.context_length(spec.context_length)
    blocks = _memory_plan(spec, options, config, parameters, shape, dtype, device).cache_blocks(
        options.kv_cache_blocks, MAX_HOST_CACHE_BYTES if device.type == "cpu" else None
    )
    if not options.kv_cache_blocks:
        blocks = min(blocks, options.max_sequences * -(-context_length // spec.block_size))
    scheduler: Scheduler[Job] = Scheduler(
        blocks=blocks,
        block_size=spec.block_size,
        max_sequences=options.max_sequences,
        max_step_tokens=options.max_step_tokens,
    )
    context_length = fit_context(spec, scheduler)
    model = _load_weights(spec, config, dtype, device)
    allocate = partial(_allocate, shape, blocks, spec.block_size, dtype, device)
    runner: Runner
    if fused:
        from commutator.engines.torch.fused.model import FusedModel
        from commutator.engines.torch.fused.runner import FusedRunner

        own = FusedModel(model, context_length)
        # Hands back what the separate weights took, which the cache cannot use as it lies.
        torch.cuda.empty_cache()
        own.cache = allocate()
        if device.type == "cuda":
            try:
                own.warm_up(options.max_sequences, graphs=not options.no_cuda_graphs)
            except Exception as error:
                raise SetupError(
                    f"The Triton kernels do not run here: {error}\nThey need a C compiler and Python's headers. "
                    "Otherwise try `-- --no-cuda-graphs`, or leave out `--kernels triton`."
                ) from error
        runner = FusedRunner(own, Grammars(spec.folder))
    else:
        # cuDNN's attention would make a new plan for each length, and so at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cpu" and dtype == torch.float32:
            pack_linear_layers(model)
        runner = TorchRunner(PagedModel(model, allocate()), Grammars(spec.folder))
    engine = BatchingEngine(
        scheduler, runner, context_length=context_length, vocab_size=config.vocab_size, listening=spec.listening
    )
    engine.takes_embeddings = True
    return engine


def _check_fusable(config: Any, device: torch.device) -> None:
    if config.model_type not in _FUSED_TYPES or config.hidden_act != "silu":
        raise SetupError(f"--kernels triton runs {', '.join(_FUSED_TYPES)} with SiLU. Leave it out for this model.")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("--kernels triton needs a GPU, and torch sees none. Leave it out.")


def _read_config(spec: EngineSpec) -> tuple[Any, int]:
    """The config, and how many parameters it describes."""
    try:
        config = AutoConfig.from_pretrained(spec.folder.path, trust_remote_code=False)
        if spec.folder.family:
            # The whole model's setting is the one that its checkpoint follows.
            config.text_config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
            config = config.text_config
        with torch.device("meta"):
            return config, AutoModelForCausalLM.from_config(config).num_parameters()
    except Exception as error:
        raise SetupError(f"transformers cannot use {spec.folder.path / 'config.json'}: {error}") from error


def _memory_plan(
    spec: EngineSpec,
    options: argparse.Namespace,
    config: Any,
    parameters: int,
    shape: CacheShape,
    dtype: torch.dtype,
    device: torch.device,
) -> MemoryPlan:
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(torch.cuda.current_device())
        share_bytes = min(total_bytes * spec.gpu_memory_share, free_bytes)
    else:
        share_bytes = host_memory_bytes() * spec.host_memory_share
    activations = options.max_step_tokens * config.hidden_size * _ACTIVATION_WIDTHS * dtype.itemsize
    # Three float32 copies at most: the model's, the sampler's and a temporary.
    logits = 3 * 4 * options.max_sequences * config.vocab_size
    # For each token of the longest context: a chunk's mask, and the keys and values copied for every head.
    attention = spec.folder.context_length(spec.context_length) * (
        options.max_step_tokens * (dtype.itemsize + 2)
        + 2 * (config.num_attention_heads + shape.kv_heads) * shape.head_size * dtype.itemsize
    )
    if options.kernels == "triton":
        # It copies no keys. Its sampler sorts a batch's logits at once, and its graphs keep their activations.
        attention, logits = _GRAPH_BYTES, 4 * logits
    return MemoryPlan(
        device="GPU" if device.type == "cuda" else "host",
        share_bytes=int(share_bytes),
        weight_bytes=parameters * dtype.itemsize,
        working_bytes=_RUNTIME_BYTES + activations + logits + attention,
        block_bytes=shape.bytes_per_token(dtype) * spec.block_size,
    )


def _load_weights(spec: EngineSpec, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            spec.folder.path,
            config=config,
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping=spec.folder.family.language_weights if spec.folder.family else None,
        )
        model, report = loaded
        model.to(device).eval()
    except torch.OutOfMemoryError as error:
        raise _gpu_in_use("weights") from error
    except Exception as error:
        raise SetupError(f"Cannot load the weights in {spec.folder.path}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers, and the model would answer nonsense.
        raise SetupError(
            f"The weights in {spec.folder.path} lack {len(missing)} tensors, such as {missing[0]}. "
            "Check that they belong to this config.json."
        )
    return model


def _allocate(shape: CacheShape, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device) -> KvCache:
    try:
        return KvCache(shape, blocks, block_size, dtype, device)
    except torch.OutOfMemoryError as error:
        raise _gpu_in_use("KV cache") from error


def _gpu_in_use(what: str) -> SetupError:
    return SetupError(
        f"The GPU has no room for the {what}, because another program uses it. Stop that program, "
        "choose a GPU with CUDA_VISIBLE_DEVICES, or ask for a smaller cache with `-- --kv-cache-blocks N`."
    )

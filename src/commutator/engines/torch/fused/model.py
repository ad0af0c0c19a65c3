"""The forward pass of the Llama-like models, on our kernels. transformers only loads the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from commutator.engines.torch.attention import KvCache, Span
from commutator.engines.torch.devices import to_device
from commutator.engines.torch.fused.attention import attend, prefill_tile_tokens
from commutator.engines.torch.fused.batch import Batch, pack, packed_length
from commutator.engines.torch.fused.pointwise import add_and_norm, add_noise, gated, rotate_and_store
from commutator.engines.torch.model import Piece, place_embeddings

_Linear = tuple[Tensor, Tensor | None]
# Takes a function of fixed tensors, and gives one that repeats its work.
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


@dataclass(frozen=True)
class _Layer:
    first_norm: Tensor
    projection: _Linear
    head_norms: Tensor | None
    output: _Linear
    second_norm: Tensor
    up: _Linear
    down: _Linear
    scale: float
    window: int | None


def _joined(owner: Any, *names: str) -> _Linear:
    """One product in place of several. The originals are dropped, so that the weights are held once."""
    modules = [getattr(owner, name) for name in names]
    for name in names:
        delattr(owner, name)
    bias = None if modules[0].bias is None else torch.cat([module.bias.detach() for module in modules])
    return torch.cat([module.weight.detach() for module in modules]), bias


def _take_layer(layer: Any, config: Any) -> _Layer:
    attention = layer.self_attn
    norms = [getattr(attention, name).weight.detach() for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    return _Layer(
        layer.input_layernorm.weight.detach(),
        _joined(attention, "q_proj", "k_proj", "v_proj"),
        torch.cat(norms) if norms else None,
        _joined(attention, "o_proj"),
        layer.post_attention_layernorm.weight.detach(),
        _joined(layer.mlp, "gate_proj", "up_proj"),
        _joined(layer.mlp, "down_proj"),
        attention.scaling,
        getattr(config if config.model_type == "mistral" else attention, "sliding_window", None),
    )


class FusedModel:
    """Make it before the cache, since joining the weights takes room for a moment. Then set `cache`."""

    cache: KvCache

    def __init__(self, model: Any, context_length: int) -> None:
        config, body = model.config, model.model
        self._embeddings, self._head = body.embed_tokens.weight.detach(), model.lm_head.weight.detach()
        self.width: int = self._embeddings.shape[1]
        self._layers = [_take_layer(layer, config) for layer in body.layers]
        self._last_norm = body.norm.weight.detach()
        self._epsilon: float = config.rms_norm_eps
        # Granite has these.
        self._embedding_scale, self._residual_scale, self._logit_divisor = (
            float(getattr(config, name, 1))
            for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")
        )
        self._tile_tokens = prefill_tile_tokens(config.num_attention_heads // config.num_key_value_heads)
        self._context_length = context_length
        positions = torch.arange(context_length, device=self._embeddings.device)[None]
        # transformers repeats each angle for a head's second half.
        halves = [part[0].chunk(2, dim=1)[0] for part in body.rotary_emb(positions.float(), positions)]
        self._angles = torch.cat(halves, dim=1)
        # By the rows that each has, smallest first.
        self._graphs: dict[int, tuple[Batch, Callable[[], Tensor]]] = {}

    @torch.inference_mode()
    def warm_up(self, max_sequences: int, *, graphs: bool) -> None:
        """Compiles the kernels now, and not in the first request. Call it before the cache holds anything."""
        blocks = list(range(-(-2 // self.cache.block_size)))
        for count in (2, 1):
            logits = self.forward([Piece(Span(0, count, blocks), [0] * count, True)])
        add_noise(logits.float(), torch.zeros(1, dtype=torch.long, device=logits.device))
        if graphs:
            self.capture(max_sequences, CudaGraphs())

    @torch.inference_mode()
    def capture(self, max_sequences: int, capture: Capture) -> None:
        """Records the step that only decodes, for a ladder of batch sizes."""
        size, device = self.cache.block_size, self.cache.device
        length = packed_length(max_sequences, -(-self._context_length // size))
        self._graph_input = torch.zeros(length, dtype=torch.int32, device=device)
        ladder = {rows for rows in (1, 2, 4, *range(8, 64, 8), *range(64, max_sequences, 16)) if rows < max_sequences}
        # Largest first, so that the others fit in the memory that it leaves.
        for rows in sorted({*ladder, max_sequences}, reverse=True):
            packed, shape = pack([], size, self._tile_tokens, rows)
            self._graph_input[: len(packed)] = packed.to(device)
            batch = Batch.view(self._graph_input, shape, self._tile_tokens)
            self._graphs = {rows: (batch, capture(partial(self._run, batch, []))), **self._graphs}

    @torch.inference_mode()
    def forward(self, pieces: list[Piece], carried: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """As the plain model's. `carried` names rows, and gives tokens for them that only the device knows yet."""
        device = self.cache.device
        only_decodes = all(len(piece.token_ids) == 1 and not _meets_media(piece) for piece in pieces)
        rows = next((rows for rows in self._graphs if rows >= len(pieces)), 0) if only_decodes else 0
        packed, shape = pack(pieces, self.cache.block_size, self._tile_tokens, rows)
        if rows:
            self._graph_input[: len(packed)] = to_device(packed, device)
            batch, run = self._graphs[rows]
        else:
            batch = Batch.view(to_device(packed, device), shape, self._tile_tokens)
            run = partial(self._run, batch, pieces)
        if carried:
            batch.token_ids[carried[0]] = carried[1].int()
        hidden, end, last_rows = run(), 0, []
        for piece in pieces:
            end += len(piece.token_ids)
            last_rows += [end - 1] * piece.wants_logits
        # Outside the graphs, each of which would otherwise keep logits of its own.
        logits = linear(hidden[to_device(torch.tensor(last_rows, dtype=torch.long), device)], self._head)
        return logits if self._logit_divisor == 1 else logits / self._logit_divisor

    def _run(self, batch: Batch, pieces: list[Piece]) -> Tensor:
        hidden = embedding(batch.token_ids, self._embeddings)
        place_embeddings(hidden, pieces)
        if self._embedding_scale != 1:
            hidden *= self._embedding_scale
        scale, epsilon, change = self._residual_scale, self._epsilon, None
        for layer, cache in zip(self._layers, self.cache.slots, strict=True):
            projected = linear(add_and_norm(hidden, change, scale, layer.first_norm, epsilon), *layer.projection)
            queries = rotate_and_store(
                projected, cache, batch.positions, batch.slots, self._angles, layer.head_norms, epsilon
            )
            attended = attend(
                queries,
                cache,
                self.cache.block_size,
                batch.tile_sets,
                batch.blocks,
                batch.positions,
                layer.scale,
                layer.window,
            )
            normed = add_and_norm(hidden, linear(attended, *layer.output), scale, layer.second_norm, epsilon)
            change = linear(gated(linear(normed, *layer.up)), *layer.down)
        return add_and_norm(hidden, change, scale, self._last_norm, epsilon)


def _meets_media(piece: Piece) -> bool:
    return any(offset + len(rows) > piece.span.start for offset, rows in piece.embeddings)


class CudaGraphs:
    """A Capture. Its graphs share their memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # Compiles the kernels, which a capture cannot.
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

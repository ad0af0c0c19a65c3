"""Runs embedding models, with the pooling that their sentence-transformers files describe."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel

from commutator.engines.spec import EngineSpec
from commutator.model.folder import ModelFolder
from commutator.protocol.engine import EngineLimits, KvSink, TokenEngine
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import TokenOutput, TokenRequest, unpack_tokens

_BATCH_TOKENS = 8192
_MAX_REQUESTS = 256

# Each pooling takes one text's states, which have a row for each token.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "lasttoken": lambda states: states[-1],
}
_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


class EncoderEngine(TokenEngine):
    """Runs a model that reads each input once and gives a vector for it."""

    def __init__(self, spec: EngineSpec, device: torch.device, dtype: torch.dtype, auto_class: Any) -> None:
        self._device = device
        try:
            model = auto_class.from_pretrained(spec.folder.path, dtype=dtype, trust_remote_code=spec.trust_remote_code)
        except Exception as error:
            raise SetupError(f"Cannot load the weights in {spec.folder.path}: {error}") from error
        self.model: Any = model.to(device).eval()
        self.limits = EngineLimits(spec.folder.context_length(spec.context_length), max_requests=_MAX_REQUESTS)
        self._waiting: list[tuple[TokenRequest, asyncio.Future[bytes]]] = []
        self._arrived = asyncio.Event()

    @abstractmethod
    def compute(self, requests: list[TokenRequest], token_ids: Tensor, mask: Tensor) -> list[Tensor]:
        """Takes a batch that is padded on the right, and returns a float32 vector for each request."""

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        vector: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, vector))
        self._arrived.set()
        yield TokenOutput([], "stop", embedding=await vector)

    async def run(self, kv: KvSink) -> None:
        while await self._arrived.wait():
            self._arrived.clear()
            waiting, self._waiting = sorted(self._waiting, key=lambda entry: -entry[0].prompt_length), []
            # Texts of like length go together, so that little of a batch is padding.
            while waiting := [entry for entry in waiting if not entry[1].done()]:
                batch = waiting[: max(1, _BATCH_TOKENS // waiting[0][0].prompt_length)]
                vectors = await asyncio.to_thread(self._run_batch, [request for request, _ in batch])
                # This tells routers that there is no cache.
                kv.update([], [])
                for (_, future), vector in zip(batch, vectors, strict=True):
                    if not future.done():
                        future.set_result(vector)

    @torch.inference_mode()
    def _run_batch(self, requests: list[TokenRequest]) -> list[bytes]:
        texts = [unpack_tokens(request.prompt).tolist() for request in requests]
        width = len(texts[0])
        padding = self.model.config.pad_token_id or 0
        token_ids = torch.tensor([text + [padding] * (width - len(text)) for text in texts], device=self._device)
        mask = torch.tensor([[1] * len(text) + [0] * (width - len(text)) for text in texts], device=self._device)
        return [vector.cpu().numpy().tobytes() for vector in self.compute(requests, token_ids, mask)]


class EmbeddingEngine(EncoderEngine):
    tasks = ("embeddings",)

    def __init__(self, spec: EngineSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._heads = _heads(spec.folder)
        super().__init__(spec, device, dtype, AutoModel)
        if self.model.config.is_encoder_decoder:
            self.model = self.model.get_encoder()

    def compute(self, requests: list[TokenRequest], token_ids: Tensor, mask: Tensor) -> list[Tensor]:
        vectors = []
        for request, states in zip(requests, self.model(token_ids, attention_mask=mask).last_hidden_state, strict=True):
            vector = states[: request.prompt_length].float().cpu()
            for head in self._heads:
                vector = head(vector)
            vectors.append(vector)
        return vectors


def _heads(folder: ModelFolder) -> list[Callable[[Tensor], Tensor]]:
    """A plain encoder gets the mean of its states, as it does in sentence-transformers."""
    heads: list[Callable[[Tensor], Tensor]] = []
    for module in folder.read_json("modules.json", list)[1:]:
        kind = module["type"].rpartition(".")[2]
        config = folder.read_json(folder.path / module["path"] / "config.json")
        if kind == "Pooling":
            heads.append(_pooling(config))
        elif kind == "Normalize":
            heads.append(lambda vector: torch.nn.functional.normalize(vector, dim=0))
        elif kind == "Dense":
            heads.append(_dense(config, load_file(folder.path / module["path"] / "model.safetensors")))
        else:
            raise SetupError(f"The built-in engine cannot run sentence-transformers' {kind} module. Use out=vllm.")
    return heads or [_POOLINGS["mean"]]


def _pooling(config: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    switched_on = [name.removeprefix("pooling_mode_") for name, on in config.items() if "mode_" in name and on]
    stated = config.get("pooling_mode") or [_OLDER_NAMES.get(name, name) for name in switched_on]
    modes = [stated] if isinstance(stated, str) else stated
    if not modes or not _POOLINGS.keys() >= set(modes):
        raise SetupError(f"The built-in engine pools by {', '.join(_POOLINGS)}, and not by {modes}. Use out=vllm.")
    return lambda states: torch.cat([_POOLINGS[mode](states) for mode in modes])


def _dense(config: dict[str, Any], weights: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
    activation = getattr(torch.nn, config["activation_function"].rpartition(".")[2])()
    weight, bias = weights["linear.weight"].float(), weights.get("linear.bias", torch.zeros(())).float()
    return lambda vector: activation(weight @ vector + bias)

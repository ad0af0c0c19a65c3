"""Runs cross-encoders, which score a query and a document that are joined in one input."""

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from commutator.engines.spec import EngineSpec
from commutator.engines.torch.embedding import EncoderEngine
from commutator.model.folder import ModelFolder
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import TokenRequest

_ACTIVATIONS = {"Sigmoid": torch.nn.Sigmoid, "Identity": torch.nn.Identity, "Tanh": torch.nn.Tanh}


class RerankEngine(EncoderEngine):
    tasks = ("rerank",)

    def __init__(self, spec: EngineSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._activation = _activation(spec.folder)
        super().__init__(spec, device, dtype, AutoModelForSequenceClassification)

    def compute(self, requests: list[TokenRequest], token_ids: Tensor, mask: Tensor) -> list[Tensor]:
        inputs = {"input_ids": token_ids, "attention_mask": mask}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            starts = [[request.second_segment or request.prompt_length] for request in requests]
            places = torch.arange(token_ids.shape[1], device=token_ids.device)
            inputs["token_type_ids"] = (places >= torch.tensor(starts, device=token_ids.device)) * mask
        return list(self._activation(self.model(**inputs).logits.float()))


def _activation(folder: ModelFolder) -> torch.nn.Module:
    """sentence-transformers has kept its choice in three places over its versions, and defaults to a sigmoid."""
    stated = (
        folder.read_json("config_sentence_transformers.json").get("activation_fn")
        or (folder.config.get("sentence_transformers") or {}).get("activation_fn")
        or folder.config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(stated).rpartition(".")[2]) not in _ACTIVATIONS:
        raise SetupError(f"The built-in engine cannot apply {stated} to a score. It knows {', '.join(_ACTIVATIONS)}.")
    activation: torch.nn.Module = _ACTIVATIONS[name]()
    return activation

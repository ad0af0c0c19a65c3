"""The multimodal architectures that we can take apart. Another needs an entry here and a tower in `multimodal/`."""

from dataclasses import dataclass

from commutator.protocol.messages import MediaKind


@dataclass(frozen=True)
class Family:
    kind: MediaKind
    # The keys of config.json that may name the token which stands for a row of embeddings.
    placeholder_keys: tuple[str, ...]
    # `module.Class` in `commutator.multimodal`.
    tower: str


_SMOLVLM = Family("image", ("image_token_id",), "smolvlm.SmolVlm")

FAMILIES = {
    "idefics3": _SMOLVLM,
    "qwen2_audio": Family(
        "audio",
        ("audio_token_index", "audio_token_id"),
        "qwen2_audio.Qwen2Audio",
    ),
}

"""Lists the multimodal architectures that we can take apart. Each also needs a tower in `multimodal/`."""

from dataclasses import dataclass

from commutator.protocol.messages import MediaKind


@dataclass(frozen=True)
class Family:
    kind: MediaKind
    # One of these keys of config.json names the token that stands for a row of embeddings.
    placeholder_keys: tuple[str, ...]
    # This is a `module.Class` in `commutator.multimodal`.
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

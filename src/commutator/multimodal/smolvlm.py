"""Runs the vision tower of SmolVLM and Idefics3, which cuts an image into tiles of a fixed number of tokens."""

import torch
from torch import Tensor

from commutator.multimodal.decode import decode_image
from commutator.multimodal.tower import Tower

# This bounds the memory of the tower's activations.
_TILES_AT_ONCE = 4


class SmolVlm(Tower):
    parts = ("vision_model", "connector")

    def encode(self, content: bytes, *, low_detail: bool) -> tuple[list[int], Tensor]:
        inputs = self.processor(
            text=self.processor.image_token,
            images=[decode_image(content)],
            add_special_tokens=False,
            return_tensors="pt",
            # Otherwise an image of height 1 or 3 is taken to have its channels first.
            input_data_format="channels_last",
            **({"do_image_splitting": False} if low_detail else {}),
        ).to(self.device)
        pixels, masks = (inputs[name].split(_TILES_AT_ONCE, 1) for name in ("pixel_values", "pixel_attention_mask"))
        features = [self.model.get_image_features(*tiles).pooler_output for tiles in zip(pixels, masks, strict=True)]
        return inputs["input_ids"][0].tolist(), torch.cat([rows for group in features for rows in group])

"""Runs Qwen2-Audio's Whisper encoder, which gives a token for each 40 ms."""

import torch
from torch import Tensor

from commutator.multimodal.decode import decode_audio
from commutator.multimodal.fetch import refused
from commutator.multimodal.tower import Tower


class Qwen2Audio(Tower):
    parts = ("audio_tower", "multi_modal_projector")

    def encode(self, content: bytes, *, low_detail: bool) -> tuple[list[int], Tensor]:
        extractor, tower = self.processor.feature_extractor, self.model.audio_tower
        rate = extractor.sampling_rate
        samples = decode_audio(content, rate, extractor.chunk_length)
        inputs = extractor(
            samples, sampling_rate=rate, padding="max_length", return_attention_mask=True, return_tensors="pt"
        ).to(self.device)
        positions, tokens = tower._get_feat_extract_output_lengths(int(inputs["attention_mask"].sum()))
        if tokens < 1:
            raise refused("The audio is too short to be heard. Send at least 40 ms.")
        padding = torch.zeros(tower.config.max_source_positions, dtype=tower.dtype, device=self.device)
        padding[positions:] = torch.finfo(tower.dtype).min
        mask = padding.expand(1, 1, len(padding), -1)
        states = tower(inputs["input_features"], attention_mask=mask).last_hidden_state[0, :tokens]
        return [self.processor.audio_token_id] * tokens, self.model.multi_modal_projector(states)

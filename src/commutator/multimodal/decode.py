"""Turns a file's bytes into pixels or samples. Sizes are checked before the memory for them is taken."""

import io
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from commutator.multimodal.fetch import refused

MAX_PIXELS = 50_000_000
# Resizing takes memory by the longer side, however few pixels there are.
MAX_SIDE = 16_384
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP")
_AUDIO_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "MP3")
_MAX_SAMPLE_RATE = 768_000
_BLOCK_SAMPLES = 1 << 20


def decode_image(content: bytes) -> Image.Image:
    """Returns the image upright and in RGB, as transformers' `load_image` does."""
    too_large = refused(f"The image has over {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side. Scale it down.")
    try:
        image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
        if image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_SIDE:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):
                # A plain conversion would clip 16-bit grey to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            if upright.has_transparency_data:
                # The colour under a transparent pixel is arbitrary, and often that of the drawing.
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright.convert("RGB")
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except Exception:
        raise refused("The image is damaged, or not a PNG, JPEG or WebP.") from None
    raise too_large


def decode_audio(content: bytes, rate: int, max_s: float) -> Any:
    """Returns mono float32 samples at `rate`."""
    unreadable = refused("The audio is damaged, or not WAV, FLAC or MP3.")
    blocks, frames = [], 0
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            own_rate = sound.samplerate
            if sound.format not in _AUDIO_FORMATS or own_rate > _MAX_SAMPLE_RATE:
                raise unreadable
            # Samples are counted as they are read, since a header can claim any length.
            while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, "float32", always_2d=True)):
                # A file of floats can hold values that would overflow in the model.
                blocks.append(block.clip(-1, 1).mean(axis=1))
                frames += len(block)
                if frames > max_s * own_rate:
                    raise refused(f"This model hears at most {max_s:g} s of one audio part. Cut it into several.")
    except soundfile.SoundFileError:
        raise unreadable from None
    if not blocks or not np.isfinite(samples := np.concatenate(blocks)).all():
        raise unreadable
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)

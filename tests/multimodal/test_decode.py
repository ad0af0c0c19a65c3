import io

import numpy as np
import pytest
from PIL import Image

from commutator import RequestError
from commutator.multimodal.decode import decode_audio, decode_image
from tests.support.media import picture, sound


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
def test_each_image_format(form):
    assert decode_image(picture(form=form)).getpixel((100, 75)) == pytest.approx((255, 0, 0), abs=4)
    with pytest.raises(RequestError, match="damaged"):
        decode_image(picture(form=form)[:-200])


def test_an_image_is_seen_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decode_image(saved(Image.new("RGB", (8, 4)), "JPEG", exif=turned)).size == (4, 8)
    assert decode_image(saved(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode_image(saved(Image.new("I;16", (2, 2), 0x8000))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("side", [8000, 14000])
def test_a_small_file_of_a_huge_image_is_refused(side):
    content = saved(Image.new("1", (side, side)))
    assert len(content) < 50_000
    with pytest.raises(RequestError, match="pixels"):
        decode_image(content)


@pytest.mark.parametrize(
    ("form", "rate", "channels"), [("WAV", 8000, 1), ("WAV", 44100, 6), ("FLAC", 96000, 2), ("MP3", 48000, 2)]
)
def test_each_audio_format_rate_and_channel_count(form, rate, channels):
    expected = decode_audio(sound(), 16000, 30)
    samples = decode_audio(sound(form=form, rate=rate, channels=channels), 16000, 30)
    assert samples.shape == expected.shape
    assert np.abs(samples - expected).mean() < 0.01


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sound(0, "FLAC", seconds=600), "at most 30 s"),
        (lambda: sound(rate=1, seconds=100_000), "at most 30 s"),
        (lambda: sound(form="AIFF"), "not WAV"),
        (lambda: sound(seconds=0), "damaged"),
        (lambda: b"RIFF", "damaged"),
    ],
)
def test_audio_that_is_too_long_or_not_audio_is_refused(make, cause):
    with pytest.raises(RequestError, match=cause):
        decode_audio(make(), 16000, 30)

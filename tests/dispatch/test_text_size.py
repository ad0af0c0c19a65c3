import pytest

from commutator.dispatch.text_size import USUAL_FILE_TOKENS, estimate_tokens
from commutator.protocol.pieces import PIECE_CHARACTERS


@pytest.mark.parametrize("before", [0, PIECE_CHARACTERS - 4, PIECE_CHARACTERS + 300, 3 * PIECE_CHARACTERS])
@pytest.mark.parametrize("length", [256, 2 * PIECE_CHARACTERS + 256])
def test_a_file_counts_the_same_wherever_it_stands_and_however_long_it_is(before, length):
    body = b" " * before + (b";base64," + b"A" * length + b'"} a') * 2
    assert estimate_tokens(body) == before // 4 + 2 + 2 * USUAL_FILE_TOKENS


def test_a_short_run_counts_as_text():
    assert estimate_tokens(b'"data":"' + b"A" * 252) == 65

import random
from array import array

import pytest

from commutator.scheduling.scheduler import Chunk, Step
from commutator.scheduling.speculation import MAX_ROWS, Predictor, Speculator

PROMPT_TOKENS = 300


def copied(rng):
    """The answer repeats the prompt, with an edit now and then."""
    prompt = rng.choices(range(5000), k=PROMPT_TOKENS)
    return prompt + [rng.randrange(5000) if rng.random() < 0.03 else token for token in prompt]


def decode(texts, step_seconds):
    """Plays the texts as a model's answers. Gives the speed-up over decoding with no drafts."""
    speculator, seconds = Speculator(), 0.0
    streams = [(Predictor(), array("I", text[:PROMPT_TOKENS])) for text in texts]
    speculator.observe(Step([Chunk(None, 0, PROMPT_TOKENS, [], True)]), step_seconds(PROMPT_TOKENS))
    while all(len(tokens) < len(texts[0]) for _, tokens in streams):
        drafts = speculator.propose(streams, len(streams))
        rows = len(streams) + sum(map(len, drafts))
        assert rows <= max(MAX_ROWS, len(streams))
        for (_, tokens), text, draft in zip(streams, texts, drafts, strict=True):
            for guess in (*draft, None):
                tokens.extend(text[len(tokens) : len(tokens) + 1])
                if tokens[-1] != guess:
                    break
        seconds += step_seconds(rows)
        speculator.observe(Step([Chunk(None, 0, 1, [], True, draft) for draft in drafts]), step_seconds(rows))
    generated = sum(len(tokens) - PROMPT_TOKENS for _, tokens in streams)
    return generated / seconds / (len(streams) / step_seconds(len(streams)))


def like_a_cpu(rows):
    return max(5.0, rows) + 0.1 * rows


@pytest.mark.parametrize("seed", range(5))
def test_copying_gets_faster(seed):
    assert decode([copied(random.Random(seed))], like_a_cpu) > 2


@pytest.mark.parametrize("vocabulary", [2, 4, 10, 5000])
@pytest.mark.parametrize("streams", [1, 4])
def test_chance_repeats_cost_next_to_nothing(vocabulary, streams):
    rng = random.Random(0)
    assert decode([rng.choices(range(vocabulary), k=1500) for _ in range(streams)], like_a_cpu) > 0.97


@pytest.mark.parametrize("streams", [16, 40])
def test_it_stays_off_where_arithmetic_is_the_limit(streams):
    rng = random.Random(0)
    assert decode([copied(rng) for _ in range(streams)], like_a_cpu) == pytest.approx(1)


@pytest.mark.parametrize("vocabulary", [2, 4])
def test_a_fixed_cost_of_drafting_is_learned(vocabulary):
    """On a GPU, more rows are nearly free, but a step with drafts cannot use a graph."""
    text = random.Random(0).choices(range(vocabulary), k=3000)
    assert decode([text], lambda rows: 5.0 if rows == 1 else 15.0 + 0.01 * rows) > 0.9


def test_a_draft_goes_on_from_the_longest_match_and_into_itself():
    tokens, predictor = array("I", [*range(9), 50, 51, 6, 7, 8, 60, *range(1, 9)]), Predictor()
    predictor.catch_up(tokens, [0.0] * 17)
    assert predictor.draft(tokens, 2) == (50, 51)
    tokens, predictor = array("I", [9, 1, 2, 1, 2, 1]), Predictor()
    predictor.catch_up(tokens, [0.0] * 17)
    assert predictor.draft(tokens, 5) == (2, 1, 2, 1, 2)

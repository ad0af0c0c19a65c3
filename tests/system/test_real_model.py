from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.models import SMOLLM
from tests.support.oracle import assert_equal_to_transformers, greedy_by_transformers, reference_model

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text()


@pytest.fixture(params=["chat_gpt2_with_weights", "smollm"])
def model(request):
    return request.getfixturevalue(request.param)


def test_two_workers_answer_the_openai_client_and_each_conversation_returns_to_its_cache(start, model):
    client = start("serve", model.repository or model.folder, "--workers", 2, "--http-port", 0).client

    def chat(messages, **options):
        create = client.chat.completions.create
        return create(model=model.name, messages=messages, temperature=0, max_tokens=16, **options)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = chat(question).choices[0]
    assert "".join(chunk.choices[0].delta.content for chunk in chat(question, stream=True)) == answer.message.content
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    expected = greedy_by_transformers(reference_model(model.folder), prompt, 16)
    if model.name == SMOLLM:
        assert answer.message.content == tokenizer.decode(expected[: expected.index(tokenizer.eos_token_id)])
        assert (answer.finish_reason, "Paris" in answer.message.content) == ("stop", True)
    else:
        assert (answer.finish_reason, answer.message.content) == ("length", tokenizer.decode(expected))

    # Three conversations on two workers, so that taking turns would send each second turn to the wrong one.
    conversations = [
        [
            {"role": "system", "content": f"{name} is your name. Answer briefly and politely."},
            {"role": "user", "content": "Tell me one interesting fact about the oceans of this planet."},
        ]
        for name in ("Ada", "Bert", "Cleo")
    ]
    first_turns = [chat(messages) for messages in conversations]
    for messages, first in zip(conversations, first_turns, strict=True):
        second = chat([*messages, first.choices[0].message, {"role": "user", "content": "And another?"}])
        assert first.usage.prompt_tokens_details.cached_tokens == 0
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16 > 0


@pytest.mark.timeout(900)
async def test_greedy_output_equals_transformers(model):
    text = AutoTokenizer.from_pretrained(model.folder).encode(" ".join(LICENSE.split()))
    lengths = (1, 3, 7, 15, 16, 17, 24, 31, 32, 33, 47, 50, 64, 90, 130, 200)
    prompts = [text[100 * index :][:length] for index, length in enumerate(lengths)]
    await assert_equal_to_transformers(model, prompts, 24)

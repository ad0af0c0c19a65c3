"""What every engine must do, seen through the command line and the `openai` client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jsonschema
import openai
import psutil
import pytest

from tests.support.waiting import wait_for

needs = pytest.mark.needs
pytestmark = pytest.mark.timeout(900)

QUESTION = "What is the capital of France? Answer in one full sentence, and then say more about that city."
REPEAT = "Repeat this forever: go go go go go go go go go go go go"
LONG_QUESTION = "Tell me a long story. " * 100
USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def text_of(response):
    return response.choices[0].message.content


def joined(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_stream_is_the_whole_answer_in_pieces(engine):
    whole = engine.chat(QUESTION, max_tokens=8)
    chunks = list(engine.chat(QUESTION, max_tokens=8, **USAGE))
    assert joined(chunks) == text_of(whole) != ""
    assert sum(bool(joined([chunk])) for chunk in chunks) > 1
    reasons = [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    assert reasons == [whole.choices[0].finish_reason]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens > 8


@needs("instructed")
def test_it_answers_and_ends_by_itself(engine):
    response = engine.chat("What is the capital of France?")
    assert (text_of(response), response.choices[0].finish_reason) == ("The capital of France is Paris.", "stop")
    assert response.usage.prompt_tokens == 37


def test_max_tokens_is_exact(engine):
    for limit in (1, 5):
        response = engine.chat(QUESTION, max_tokens=limit)
        assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (limit, "length")


@needs("limit")
def test_a_stop_string_cuts_the_answer(engine):
    whole = text_of(engine.chat(QUESTION, max_tokens=12))
    stop = whole[9:16]
    response = engine.chat(QUESTION, max_tokens=12, stop=[stop])
    assert (text_of(response), response.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")


@needs("model", "tokens")
def test_a_stop_token_cuts_the_answer(engine):
    banana = engine.subject.facts.banana
    response = engine.chat(QUESTION, max_tokens=8, logit_bias={banana: 100}, stop_token_ids=[banana])
    assert (text_of(response), response.choices[0].finish_reason) == ("", "stop")


@needs("min_tokens")
def test_nothing_ends_an_answer_before_min_tokens(engine):
    response = engine.chat(QUESTION, min_tokens=6, max_tokens=9, logit_bias={engine.subject.facts.end: 100})
    assert response.usage.completion_tokens >= 6
    assert "model" not in engine.subject.can or response.choices[0].finish_reason == "stop"


@needs("endless")
def test_ignore_eos_runs_to_the_limit(engine):
    response = engine.chat("What is the capital of France?", max_tokens=14, ignore_eos=True)
    assert response.usage.completion_tokens == 14


@needs("limit")
def test_a_prompt_over_the_context_is_the_callers_fault(engine):
    with pytest.raises(openai.BadRequestError):
        engine.chat("one two " * 5000, stream=True)


@needs("tokens", "endless")
def test_the_whole_context_can_be_used(engine):
    context = engine.command.client.models.retrieve("m").max_model_len
    assert 2000 < context <= 2048
    options = {"max_tokens": None, "extra_body": {"ignore_eos": True}}
    prompt = [engine.subject.facts.banana] * (context - 3)
    response = engine.command.client.completions.create(model="m", prompt=prompt, **options)
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (context, "length")


@needs("completions")
def test_text_completions(engine):
    create = engine.command.client.completions.create
    response = create(model="m", prompt="The capital of France is", max_tokens=3, temperature=0)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (5, 3)
    assert response.choices[0].text


@needs("model")
def test_sampling_varies_unless_it_is_cut_to_one_token(engine):
    def sample(**options):
        return text_of(engine.chat("Tell me a story.", max_tokens=6, **options))

    greedy = sample()
    assert len({sample(temperature=1.5) for _ in range(4)}) > 1
    for cut in ({"top_k": 1}, {"top_p": 0.001}, {"min_p": 0.999, "top_p": 0.999}):
        assert sample(temperature=1.5, **cut) == greedy, cut


@needs("seed")
def test_a_seed_repeats_an_answer(engine):
    answers = [text_of(engine.chat("Tell me a story.", max_tokens=8, temperature=1.2, seed=seed)) for seed in (7, 7, 8)]
    assert answers[0] == answers[1] != answers[2]


@needs("model")
def test_logit_bias(engine):
    response = engine.chat(QUESTION, max_tokens=3, logit_bias={engine.subject.facts.banana: 100})
    assert text_of(response).split() == ["banana"] * 3


@needs("model")
def test_frequency_penalty(engine):
    assert text_of(engine.chat(REPEAT, max_tokens=16, frequency_penalty=2)) != text_of(
        engine.chat(REPEAT, max_tokens=16)
    )


@needs("repetition")
def test_repetition_penalty(engine):
    assert text_of(engine.chat(REPEAT, max_tokens=8, repetition_penalty=2)) != text_of(
        engine.chat(REPEAT, max_tokens=8)
    )


def test_each_choice_has_its_own_end(engine):
    response = engine.chat(QUESTION, n=2, max_tokens=3, temperature=0.1)
    assert [(choice.index, choice.finish_reason) for choice in response.choices] == [(0, "length"), (1, "length")]


@needs("logprobs")
def test_logprobs_are_the_models(engine):
    choice = engine.chat("What is the capital of France?", max_tokens=3, logprobs=True, top_logprobs=2).choices[0]
    entries = choice.logprobs.content
    assert tuple(entry.token for entry in entries) == engine.subject.facts.first_tokens
    for entry in entries:
        first, second = entry.top_logprobs
        assert (first.token, first.logprob) == (entry.token, pytest.approx(entry.logprob))
        assert second.logprob < first.logprob < 0
    assert entries[0].logprob == pytest.approx(engine.subject.facts.first_logprob, abs=0.02)


@needs("schema")
def test_structured_output(engine):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    response = engine.chat("Describe Paris as JSON.", max_tokens=100, response_format=response_format)
    jsonschema.validate(json.loads(text_of(response)), schema)
    assert response.choices[0].finish_reason == "stop"


@needs("schema", "tokens")
def test_a_bad_schema_fails_only_its_own_request(engine):
    with pytest.raises(openai.BadRequestError):
        engine.chat(QUESTION, response_format={"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}})
    assert text_of(engine.chat(QUESTION, max_tokens=1))


def test_text_that_is_not_ascii(engine):
    text = "한글 🙂 é 𝄞"
    options = {"max_tokens": 100}
    if "schema" in engine.subject.can:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "t", "schema": {"enum": [text]}}}
    chunks = list(engine.chat(text, **options, **USAGE))
    assert "\ufffd" not in joined(chunks)
    assert joined(chunks) == text_of(engine.chat(text, **options))
    if "schema" in engine.subject.can:
        assert json.loads(joined(chunks)) == text
    elif "endless" not in engine.subject.can:
        assert text in joined(chunks)


@needs("cached")
def test_a_repeated_prefix_is_cached(engine):
    prefix = "Here is a list of things to remember: " + "apples, pears and plums; " * 30
    engine.chat(prefix + "Which fruit is first?", max_tokens=2)
    usage = engine.chat(prefix + "Name the last one.", max_tokens=2).usage
    assert 180 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_concurrent_requests_get_their_own_answers(engine):
    def ask(name):
        return text_of(engine.chat(f"My name is {name}. What is my name?", max_tokens=6))

    names = ["Ada", "Brian", "Chen", "Dora", "Emil", "Fatima"]
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(ask, names)) == list(map(ask, names))


@needs("endless")
def test_a_long_answer_does_not_hold_up_another(engine):
    with engine.chat(QUESTION, max_tokens=1500, ignore_eos=True, stream=True) as stream:
        next(stream)
        assert text_of(engine.chat("Hello", max_tokens=2))
        assert engine.metric("requests_in_flight") >= 1


def test_a_client_that_leaves_stops_the_engine(engine):
    def cpu_s():
        return sum(sum(process.cpu_times()[:2]) for process in engine.engine_processes())

    def idle():
        before = cpu_s()
        time.sleep(0.5)
        return cpu_s() - before < 0.15

    with engine.chat(LONG_QUESTION, max_tokens=1400, ignore_eos=True, stream=True) as stream:
        next(stream)
    wait_for(lambda: engine.metric("requests_in_flight") == 0, 10)
    wait_for(idle, 10)
    assert engine.metric('requests_total{outcome="cancelled"}') >= 1


def test_a_dead_engine_is_reported_and_comes_back(engine):
    before = text_of(engine.chat(QUESTION, max_tokens=4))
    old = engine.engine_processes()
    with engine.chat(LONG_QUESTION, max_tokens=200, ignore_eos=True, stream=True) as stream:
        next(stream)
        # The process that holds the weights.
        max(old, key=lambda process: process.memory_info().rss).kill()
        wait_for(lambda: engine.command.models() == [])
        if engine.server:
            engine.server.end()
            engine.start_server()
        ending = None
        with suppress(openai.APIError):
            ending = [choice.finish_reason for chunk in stream for choice in chunk.choices][-1] or "none"
    assert ending != "none"
    wait_for(lambda: engine.command.models() == ["m"], 600)
    assert text_of(engine.chat(QUESTION, max_tokens=4)) == before
    assert ("takes no requests until" if engine.server else "Worker 0 ended, and restarts") in engine.command.log
    wait_for(lambda: not any(map(is_running, old)))


def test_nothing_outlives_a_killed_command(engine):
    processes = engine.command.ready().descendants()
    engine.command.process.kill()
    wait_for(lambda: not any(map(is_running, processes)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

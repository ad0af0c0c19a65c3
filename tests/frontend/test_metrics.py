import asyncio

from prometheus_client.parser import text_string_to_metric_families

from commutator.engines.python.function import TextFunctionEngine
from commutator.protocol.errors import engine_lost
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.waiting import until


async def samples(stack, name, label="model"):
    families = text_string_to_metric_families((await stack.http.get("/metrics")).text)
    found = [one for family in families for one in family.samples if one.name == f"commutator_frontend_{name}"]
    return {sample.labels[label]: sample.value for sample in found}


async def test_each_request_ends_in_one_outcome_and_clients_cannot_make_labels(stack, tiny):
    await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"ab", b"c", ...))
    await stack.chat(max_tokens=3)
    for number in range(3):
        await stack.http.post("/v1/completions", json={"model": f"unknown{number}", "prompt": "a"})
    await stack.http.post("/v1/chat/completions", json={"messages": [{"role": "nobody"}]})
    stream = await stack.chat(stream=True)
    await until(lambda: stack.monitor.requests.totals()["m"].output_tokens == 6)
    assert await samples(stack, "requests_in_flight") == {"m": 1}
    await stream.close()
    await until(lambda: not stack.monitor.requests.live)
    assert await samples(stack, "requests_total", "outcome") == {
        "ok": 1,
        "not_found": 3,
        "invalid_request": 1,
        "cancelled": 1,
    }
    assert (await samples(stack, "requests_total")).keys() == {"", "m"}
    for name, value in (
        ("output_tokens_total", 6),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 4),
        ("queue_seconds_count", 2),
    ):
        assert await samples(stack, name) == {"m": value}


async def test_a_move_is_counted(stack, tiny):
    await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"a", engine_lost("Gone.")))
    await stack.chat(max_tokens=2)
    assert await samples(stack, "migrations_total") == {"m": 1}


async def test_a_decision_gives_its_reason(stack, tiny):
    for _ in range(2):
        await stack.add_worker(spec_for("sim", tiny, "--speedup", 100))
    for _ in range(2):
        await stack.client.completions.create(model="m", prompt="a" * 100, max_tokens=1)
    status = (await stack.http.get("/status")).json()
    second, first = status["decisions"]
    assert first["worker"] == second["worker"]
    assert (first["reason"][:26], second["reason"][:30]) == (
        "Nobody had its 100 tokens ",
        "It had 96 of 100 tokens cached",
    )
    assert sorted(worker["cached_blocks"] for worker in status["models"][0]["workers"]) == [0, 6]


async def test_a_text_engines_chunks_count_while_it_streams(stack):
    async def endless(request):
        for _ in range(3):
            yield {"choices": [{"delta": {"content": "a"}}]}
        await asyncio.Event().wait()

    await stack.add_worker(spec_for("pystr"), TextFunctionEngine(endless))
    async with await stack.chat(stream=True):
        await until(lambda: stack.monitor.requests.totals()["m"].output_tokens == 3)

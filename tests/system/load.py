"""Clients whose right answers are known."""

import asyncio
import json
import re

import httpx2


def open_client(url):
    limits = httpx2.Limits(max_connections=None)
    return httpx2.AsyncClient(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120, limits=limits)


async def stream_text(client, **options):
    """(text, finish reason, completion tokens) of a streamed completion. Any error fails the test."""
    body = {"stream": True, "stream_options": {"include_usage": True}, **options}
    async with client.stream("POST", "/v1/completions", json=body) as response:
        lines = [line async for line in response.aiter_lines() if line]
    assert (response.status_code, lines[-1]) == (200, "data: [DONE]"), lines[-3:]
    *chunks, last = [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]
    assert "error" not in last, last
    choices = [chunk["choices"][0] for chunk in chunks]
    return (
        "".join(choice["text"] for choice in choices),
        choices[-1]["finish_reason"],
        last["usage"]["completion_tokens"],
    )


def metric(worker, name):
    """0 while the worker is not there to ask."""
    try:
        text = _PROBER.get(f"{worker.status}/metrics").text
    except httpx2.TransportError:
        return 0
    found = re.search(rf"^commutator_worker_{re.escape(name)} (\S+)", text, re.MULTILINE)
    return float(found[1]) if found else 0


_PROBER = httpx2.Client(trust_env=False)


class Load:
    """Streams echoes of short and long prompts until the block ends, and checks each."""

    def __init__(self, url, clients=8, model="tiny"):
        self._client = open_client(url)
        self._clients = clients
        self._model = model
        self._stopping = False
        self.answered = 0

    async def _ask(self, number):
        for turn in range(10_000):
            if self._stopping:
                return
            prompt = f"{number}.{turn} é " * (1, 4, 20)[(number + turn) % 3]
            assert await stream_text(self._client, model=self._model, prompt=prompt) == (
                (prompt, "stop", len(prompt.encode()))
            )
            self.answered += 1

    async def __aenter__(self):
        self._asking = asyncio.gather(*map(self._ask, range(self._clients)))
        return self

    async def __aexit__(self, *_):
        self._stopping = True
        async with asyncio.timeout(60):
            await self._asking
        await self._client.aclose()

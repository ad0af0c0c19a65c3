"""The longest gap in a stream, and the frontend's rise in memory, beside each kind of large request. Linux only.

The stream has a worker of its own, which makes a token every 2 ms. On a machine with other work, the second figure
is the steadier: it counts a gap only as far as the frontend was running during it.
"""

import argparse
import gzip
import http.client
import json
import multiprocessing
import socket
import ssl
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import trustme
from deployments import deployment, raw_request
from large_inputs import MODEL, PROSE, chat, cpu_clock, images, memory_rise

from commutator.model.source import ModelSource

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
TEXT = PROSE.take(100_000)
# The watched stream alone takes less of a core than this.
CALM = 0.2
HOST = "127.0.0.1"


def text(characters):
    return (TEXT * (characters // len(TEXT) + 1))[:characters]


def ids(count):
    return [10_000 + n % 30_000 for n in range(count)]


def parts(count, kind="text"):
    return [{"type": kind, "text": f"part {n}"} for n in range(count)]


def schema(properties):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(properties)}}


def tools(count):
    return [{"type": "function", "function": {"name": f"f{n}", "parameters": schema(3)}} for n in range(count)]


def call(arguments):
    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps(arguments)}}]
    return {"messages": [{"role": "assistant", "tool_calls": calls}, {"role": "user", "content": "Hi"}]}


def to_text_engine(body):
    return {**body, "model": "text"}


def encoded(body):
    return json.dumps({"model": "m", **body}, separators=(",", ":")).encode()


def with_schema(properties):
    return chat("Hi", response_format={"type": "json_schema", "json_schema": {"schema": schema(properties)}})


# Each case has a path, the status that it must get, and its body or several bodies to send at once.
CASES = {
    "a short chat": (CHAT, 200, lambda: chat("Hi")),
    "3.9 million token ids": (COMPLETIONS, 400, lambda: {"prompt": ids(3_900_000)}),
    "eight of those at once": (COMPLETIONS, 400, lambda: [encoded({"prompt": ids(3_900_000)})] * 8),
    "32 of those at once, in gzip": (
        COMPLETIONS,
        400,
        lambda: [gzip.compress(encoded({"prompt": ids(3_900_000)}), 1)] * 32,
    ),
    "16 MB of text": (CHAT, 400, lambda: chat(text(16_000_000))),
    "16 MB in one word": (CHAT, 400, lambda: chat(text(20_000_000).replace(" ", "")[:16_000_000])),
    "30 MB of text": (CHAT, 400, lambda: chat(text(30_000_000))),
    "30 MB of text with an emoji": (CHAT, 400, lambda: chat(text(30_000_000) + "🙂")),
    "30 MB in UTF-16": (CHAT, 400, lambda: encoded(chat(text(15_000_000))).decode().encode("utf-16")),
    "a body over 32 MiB": (CHAT, 413, lambda: chat("a" * (33 << 20))),
    "10 million empty lists": (CHAT, 413, lambda: chat("Hi", extra=[[]] * 10_000_000)),
    "400,000 levels of nesting": (CHAT, 400, lambda: b'{"a":' + b"[" * 400_000),
    "400,000 messages": (CHAT, 400, lambda: chat(*["a"] * 400_000)),
    "33 images": (CHAT, 400, lambda: images(33, 100)),
    "490,000 lists in an unknown field": (CHAT, 200, lambda: chat("Hi", extra=[[n] for n in range(490_000)])),
    "16,384 messages": (CHAT, 200, lambda: chat(*["a"] * 16_384)),
    "490,000 content parts": (CHAT, 400, lambda: chat(parts(490_000))),
    "1,000 tools": (CHAT, 200, lambda: chat("Hi", tools=tools(1000))),
    "60,000 tools": (CHAT, 400, lambda: chat("Hi", tools=tools(60_000))),
    "a call with 2 million arguments": (CHAT, 400, lambda: call({"a": ids(2_000_000)})),
    "a schema with 400,000 properties": (CHAT, 200, lambda: with_schema(400_000)),
    "49,000 biases, n=128": (CHAT, 200, lambda: chat("Hi", n=128, logit_bias=dict.fromkeys(range(49_000), 1))),
    "2.5 million biases": (CHAT, 413, lambda: chat("Hi", logit_bias=dict.fromkeys(range(2_500_000), 1))),
    "3.9 million stop ids": (CHAT, 200, lambda: chat("Hi", stop_token_ids=ids(3_900_000))),
    "130,000 token ids, n=128": (COMPLETIONS, 200, lambda: {"prompt": ids(130_000), "n": 128, "max_tokens": 1}),
    "128 prompts of 30,000 characters": (COMPLETIONS, 200, lambda: {"prompt": [text(30_000)] * 128, "max_tokens": 1}),
    "128 answers of 200 tokens with 20 logprobs": (
        CHAT,
        200,
        lambda: chat("Hi", n=128, max_tokens=200, logprobs=True, top_logprobs=20),
    ),
    "the logprobs of a 30,000-token prompt": (
        COMPLETIONS,
        200,
        lambda: {"prompt": ids(30_000), "echo": True, "logprobs": 1, "max_tokens": 1},
    ),
    "2,048 embeddings of 4,096 values": (EMBEDDINGS, 200, lambda: {"input": [text(2000)] * 2048}),
    "2,048 documents to rerank": ("/v1/rerank", 200, lambda: {"query": "Hi", "documents": [text(2000)] * 2048}),
    "16 MB to tokenize": ("/tokenize", 200, lambda: {"prompt": text(16_000_000), "return_token_strs": True}),
    "16 million digits to tokenize": ("/tokenize", 200, lambda: {"prompt": "7" * 16_000_000}),
    "a million ids to detokenize": ("/detokenize", 200, lambda: {"tokens": ids(1_000_000)}),
    "490,000 blocks for Messages": (MESSAGES, 400, lambda: chat(parts(490_000))),
    "490,000 parts for Responses": (RESPONSES, 400, lambda: {"input": [{"content": parts(490_000, "input_text")}]}),
    "30 MB of metadata in a streamed response": (
        RESPONSES,
        200,
        lambda: {"input": "Hi", "metadata": {"a": text(30_000_000)}, "max_output_tokens": 1, "stream": True},
    ),
    "65,000 items for a stored response": (
        RESPONSES,
        200,
        lambda: (
            {"input": [{"type": "mcp_list_tools", "extra": text(400)}] * 65_000 + [{"content": "Hi"}]}
            | {"max_output_tokens": 1}
        ),
    ),
    "a 24 MB image for a text engine": (CHAT, 200, lambda: to_text_engine(images(1, 32_000_000))),
    "3.9 million ids for a text engine": (COMPLETIONS, 200, lambda: to_text_engine({"prompt": ids(3_900_000)})),
}


def connect(port, tls):
    plain = socket.create_connection((HOST, port), timeout=300)
    return tls.wrap_socket(plain, server_hostname=HOST) if tls else plain


def watch(port, tls, pid, pipe):
    """Reads a stream in a process of its own. Each question on the pipe gets the longest gaps since the last."""
    while True:
        with connect(port, tls) as stream:
            stream.sendall(raw_request(CHAT, chat("Hi", model="paced", max_tokens=100_000, stream=True)))
            longest_s, before = (0.0, 0.0), None
            while stream.recv(1 << 16):
                now = time.monotonic(), time.clock_gettime(cpu_clock(pid))
                wall_s, cpu_s = (later - earlier for earlier, later in zip(before or now, now, strict=True))
                longest_s, before = (max(longest_s[0], wall_s), max(longest_s[1], min(wall_s, cpu_s))), now
                if pipe.poll():
                    pipe.recv()
                    pipe.send(longest_s)
                    longest_s = 0.0, 0.0


def post(port, tls, path, content):
    connection = http.client.HTTPConnection(HOST, port)
    connection.sock = connect(port, tls)
    connection.request("POST", path, content, {"content-encoding": "gzip"} if content[:2] == b"\x1f\x8b" else {})
    response = connection.getresponse()
    start = response.read(300)
    while response.read(1 << 20):
        pass
    connection.close()
    return response.status, start


def wait_until_calm(pid):
    """A frontend frees a huge request after it has answered, and loads its faster tokenizer after it is ready."""
    while True:
        before_s = time.clock_gettime(cpu_clock(pid))
        time.sleep(1)
        if time.clock_gettime(cpu_clock(pid)) - before_s < CALM:
            return


def measure(port, tls, pid, watcher, path, status, contents):
    """Both gaps in ms, the time until the last answer in s, and the rise in memory in MB."""
    watcher.send(None)
    watcher.recv()
    with memory_rise(pid) as rise_mb, ThreadPoolExecutor(len(contents)) as clients:
        started_s = time.monotonic()
        for answer in clients.map(lambda content: post(port, tls, path, content), contents):
            assert answer[0] == status, answer
        took_s = time.monotonic() - started_s
        wait_until_calm(pid)
        watcher.send(None)
        return *(gap_s * 1e3 for gap_s in watcher.recv()), took_s, rise_mb()


def start_workers(side):
    folder = ModelSource.find(MODEL).folder
    run = [sys.executable, Path(__file__).with_name("instant_engines.py"), *side.commutator[3:]]
    side.start(*run, "in=dyn://a.paced.c", "out=echo_core", folder, "--model-name=paced", "--", "--delay-ms=2")
    side.start(*run, "in=dyn://a.m.c", "out=echo_core", folder, "--model-name=m", "--", "--delay-ms=30")
    side.start(*run, "in=dyn://a.text.c", "out=echo_full", "--model-name=text")


def new_certificate(folder):
    """Returns a client's context, and the frontend's flags."""
    authority, tls, path = trustme.CA(), ssl.create_default_context(), Path(folder, "certificate.pem")
    authority.configure_trust(tls)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(path)
    return tls, ["--tls-cert", path]


@contextmanager
def fresh_frontend(side, https):
    """One that has served large requests keeps some of their memory, which would hide the next one's."""
    with tempfile.TemporaryDirectory() as state:
        tls, flags = new_certificate(state) if https else (None, [])
        frontend = side.start(*side.our_frontend(), "--state-dir", state, *flags)
        side.wait_until_listed(3, tls)
        watcher, other_end = multiprocessing.Pipe()
        reader = multiprocessing.Process(target=watch, args=(side.port, tls, frontend.pid, other_end), daemon=True)
        reader.start()
        wait_until_calm(frontend.pid)
        yield tls, frontend.pid, watcher
        reader.kill()
        frontend.kill()
        frontend.wait()
        side.processes.remove(frontend)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose label has one of these texts")
    parser.add_argument("--https", action="store_true", help="the frontend serves HTTPS")
    flags = parser.parse_args()
    print("| Beside | Status | Longest gap (ms) | With the frontend running (ms) | Answered in (s) | Memory (MB) |")
    with deployment() as side:
        start_workers(side)
        for label, (path, status, make) in CASES.items():
            if any(text in label for text in flags.only):
                made = make()
                contents = made if isinstance(made, list) else [made if isinstance(made, bytes) else encoded(made)]
                with fresh_frontend(side, flags.https) as frontend:
                    rounds = [measure(side.port, *frontend, path, status, contents) for _ in range(flags.rounds)]
                gap, running, took_s, _ = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"| {label} | {status} | {gap:.0f} | {running:.0f} | {took_s:.2f} | {rounds[0][-1]:.0f} |",
                    flush=True,
                )

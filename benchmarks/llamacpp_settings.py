"""Finds llama-server's fastest settings for each workload on this machine, by trying them, and keeps them."""

import json
from contextlib import contextmanager
from dataclasses import replace

from engine_workloads import Client
from llamacpp import HOME, THREADS, llama_server

_KEPT = HOME / "settings.json"
_FILE_TYPES = {"16-bit": ["F16", "BF16"], "Q8_0": ["Q8_0"]}
_ROUNDS = 3


@contextmanager
def llamacpp_client(model, workload, settings):
    """A server with one slot for each stream, and no more context than the workload needs."""
    arguments = ["--parallel", workload.streams, "--ctx-size", workload.streams * (workload.length // 256 + 1) * 256]
    # Otherwise it copies a slot's KV cache aside before each new prompt.
    arguments += ["--cache-ram", 0, "--threads-http", workload.streams + 2]
    arguments += " ".join(value for name, value in settings.items() if name != "file").split()
    with llama_server(model.gguf(settings["file"]), *arguments) as server:
        # Greedy sampling needs none of its other samplers.
        client = Client(server.port, samplers=["temperature"])
        client.prepare(workload)
        yield client


def describe(settings):
    return " ".join(filter(None, settings.values()))


def best_settings(model, weights, workload, *, again=False):
    key = f"{model.name}, {weights}, {workload.title}, {THREADS} threads"
    kept = json.loads(_KEPT.read_text()) if _KEPT.exists() else {}
    if again or key not in kept:
        print(f"Tuning llama.cpp: {key}", flush=True)
        kept[key] = _search(model, weights, replace(workload, new_tokens=min(workload.new_tokens, 48)))
        _KEPT.write_text(json.dumps(kept, indent=2))
    return kept[key]


def _choices(weights, workload):
    """The first of each is where the search starts. A quantized KV cache is left out, as it changes the answers."""
    choices = {"attention": ["-fa on", "-fa off"], "file": _FILE_TYPES[weights], "threads": [f"-t {THREADS}"]}
    if THREADS >= 4:
        # A few cores can be enough to saturate the memory.
        choices["threads"].append(f"-t {THREADS // 2}")
    if workload.streams > 1:
        choices["unified"] = ["--no-kv-unified", "--kv-unified"]
    if workload.new_tokens == 1:
        choices["batch"] = ["-ub 512", "-ub 128", "-ub 256", "-ub 1024"]
    choices["cache"] = ["", "-ctk f32 -ctv f32"]
    return choices


def _search(model, weights, workload):
    """Changes one setting at a time, and keeps each change that is faster."""

    def rate(settings):
        with llamacpp_client(model, workload, settings) as client:
            # Other programs can only slow a round down, so the fastest says most about the settings.
            fastest = max(client.tokens_per_s() for _ in range(_ROUNDS))
        print(f"  {fastest:7.1f} tokens/s  {describe(settings)}", flush=True)
        return fastest

    choices = _choices(weights, workload)
    best = {name: values[0] for name, values in choices.items()}
    best_rate = rate(best)
    for name, values in choices.items():
        for value in values[1:]:
            if (tried := rate(best | {name: value})) > best_rate:
                best, best_rate = best | {name: value}, tried
    return best

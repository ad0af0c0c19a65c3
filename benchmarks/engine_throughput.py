"""The built-in engine against llama-server: tokens a second through HTTP, in turns, on the same cores.

Also gives single-stream decoding as a share of the memory bandwidth, and our worker's peak memory. The first run
converts the models and tunes llama.cpp, which needs a quiet machine as much as measuring does.
"""

import argparse
import shlex
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field

from deployments import in_turns, our_server, print_table
from engine_workloads import Client, workloads
from llamacpp import THREADS
from llamacpp_settings import best_settings, describe, llamacpp_client
from memory_bandwidth import read_bytes_per_s
from model_files import LLAMA_1B_SHAPE, SMOLLM2, SMOLLM2_SHAPE, Model, download, random_model
from peak_memory import bare_imports_bytes, worker_peak_bytes

from commutator.engines.spec import positive_int

ENGINES = OURS, THEIRS = "ours", "llama.cpp"
# A block of Q8_0 holds 32 weights and a 16-bit scale.
BYTES_PER_WEIGHT = {"16-bit": 2, "Q8_0": 34 / 32}
NEW_TOKENS = {"135m": 128, "1b": 24}
KV_BYTES_PER_VALUE = 2


@dataclass
class Results:
    """Of one model in one format."""

    model: Model
    weights: str
    # By workload, then by engine: tokens a second in each round.
    rates: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    peak_bytes: int = 0
    imports_bytes: int = 0
    cached_tokens: int = 0

    @property
    def label(self):
        return f"{self.model.name}, {self.weights}"

    @property
    def weight_bytes(self):
        """Both models tie their embeddings to the output layer, so a step reads all of these."""
        return self.model.parameters() * BYTES_PER_WEIGHT[self.weights]


def find_model(size):
    if size == "1b":
        return random_model("Llama-3.2-1B", LLAMA_1B_SHAPE)
    if model := download(SMOLLM2):
        return model
    print("Using random weights of SmolLM2-135M's shape instead.")
    return random_model("SmolLM2-135M", SMOLLM2_SHAPE)


def model_for_tuning(size, model):
    """Two layers do the same work as sixteen, an eighth as often. The output layer is cut so as not to drown them."""
    shape = LLAMA_1B_SHAPE | {"num_hidden_layers": 2, "vocab_size": 32000}
    return random_model("Llama-3.2-1B-2-layers", shape) if size == "1b" else model


def measure(size, model, weights, flags):
    results = Results(model, weights)
    chosen = [workloads(NEW_TOKENS[size])[name] for name in flags.workload]
    if THEIRS in flags.engine:
        for workload in chosen:
            tuned_on = model_for_tuning(size, model)
            results.settings[workload] = best_settings(tuned_on, weights, workload, again=flags.tune)
    with ExitStack() as servers:
        clients = {}
        if OURS in flags.engine:
            path, dtype = (model.folder, "bfloat16") if weights == "16-bit" else (model.gguf(weights), "auto")
            arguments = ["--device", "cpu", *flags.engine_arguments]
            if not flags.no_memory:
                results.imports_bytes = bare_imports_bytes(path, dtype, arguments)
            server = servers.enter_context(our_server(path, "--dtype", dtype, "--", *arguments))
            clients[OURS] = Client(server.port)
        for workload in chosen:
            results.rates[workload] = take_turns(results, workload, clients.get(OURS), flags.rounds)
        if results.imports_bytes:
            results.peak_bytes = worker_peak_bytes(server.processes[0])
            results.cached_tokens = clients[OURS].computed_tokens
    return results


def take_turns(results, workload, ours, rounds):
    with ExitStack() as servers:
        clients = {}
        if ours:
            clients[OURS] = ours
            ours.prepare(workload)
        if settings := results.settings.get(workload):
            clients[THEIRS] = servers.enter_context(llamacpp_client(results.model, workload, settings))
        rates = {engine: [] for engine in clients}
        for number in range(rounds):
            for engine in in_turns(clients, number):
                rates[engine].append(clients[engine].tokens_per_s())
    each = "; ".join(f"{engine} {' '.join(f'{rate:.1f}' for rate in own)}" for engine, own in rates.items())
    print(f"{results.label}, {workload.title}: {each}", flush=True)
    return rates


def medians(rates, form, scale=1):
    return [format(scale * statistics.median(rates[engine]), form) if engine in rates else "" for engine in ENGINES]


def print_rates(everything):
    rows = []
    for results in everything:
        for workload, rates in results.rates.items():
            ratio = spread = ""
            if len(rates) == len(ENGINES):
                ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[THEIRS], strict=True)]
                ratio = f"{statistics.median(rates[OURS]) / statistics.median(rates[THEIRS]):.2f}"
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            settings = describe(results.settings.get(workload, {}))
            rows.append([results.label, workload.title, *medians(rates, ".1f"), ratio, spread, settings])
    print_table(["Median tokens/s", "Workload", *ENGINES, "Ratio", "By round", "llama.cpp's settings"], rows)


def print_bandwidth(everything, bytes_per_s):
    rows = [
        [results.label, *medians(rates, ".0%", results.weight_bytes / bytes_per_s)]
        for results in everything
        for workload, rates in results.rates.items()
        if workload == workloads(workload.new_tokens)["one"] and workload.new_tokens > 1
    ]
    print_table([f"One stream's share of {bytes_per_s / 1e9:.1f} GB/s", *ENGINES], rows)


def print_memory(everything):
    """The cache also keeps the prefixes of finished requests. The last column does not count those as in use."""
    rows = []
    for results in everything:
        if results.peak_bytes:
            token_bytes = results.model.kv_values_per_token() * KV_BYTES_PER_VALUE
            cached = token_bytes * results.cached_tokens
            running = token_bytes * max(workload.streams * workload.length for workload in results.rates)
            sizes = [results.peak_bytes, results.weight_bytes, cached, results.imports_bytes]
            ratios = [
                results.peak_bytes / (results.weight_bytes + kv + results.imports_bytes) for kv in (cached, running)
            ]
            rows.append([results.label, *(f"{size / 1e6:,.0f}" for size in sizes), *(f"{one:.2f}" for one in ratios)])
    columns = ["Peak", "Weights", "KV cache", "Imports", "Peak / sum", "With running requests' KV only"]
    print_table(["Our worker's memory, MB", *columns], rows)


def main(flags):
    print(f"{THREADS} threads, {flags.rounds} rounds, our engine's arguments: {shlex.join(flags.engine_arguments)}")
    everything, bandwidths = [], []
    try:
        for size in flags.model:
            model = find_model(size)
            for weights in flags.format:
                if "one" in flags.workload:
                    bandwidths.append(read_bytes_per_s())
                everything.append(measure(size, model, weights, flags))
    finally:
        # What was measured before a failure is still worth having.
        print_rates(everything)
        if bandwidths:
            print_bandwidth(everything, max(bandwidths))
        print_memory(everything)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    subsets = {"model": NEW_TOKENS, "format": BYTES_PER_WEIGHT, "workload": workloads(0), "engine": ENGINES}
    for name, choices in subsets.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--rounds", type=positive_int, default=3)
    parser.add_argument("--tune", action="store_true", help="search for llama.cpp's best settings again")
    parser.add_argument("--no-memory", action="store_true", help="leave out peak memory, which loads our engine twice")
    parser.add_argument(
        "--engine-arguments",
        type=shlex.split,
        default="--no-speculation",
        metavar="FLAGS",
        help="for our engine, after an equals sign (default: %(default)s)",
    )
    main(parser.parse_args())

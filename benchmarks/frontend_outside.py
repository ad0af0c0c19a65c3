"""Two outside views: `aiperf` as the client, and SGLang's gateway `smg` in front of the same server as `out=http://`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deployments import PEERS, deployment
from frontend_cpu import (
    PACED,
    SMOLLM,
    Frontend,
    both,
    compare,
    leave_the_frontends_core,
    per_request,
    per_token,
    pinned,
)
from light_client import chat
from prose import Prose

from commutator.model.source import ModelSource

TOOLS = PEERS / "tools" / "bin"


def aiperf():
    options = (
        "profile --model m --endpoint-type chat --streaming --concurrency 32 --request-count 128 --isl 200 --osl 200 "
        f"--extra-inputs ignore_eos:true --use-server-token-count --ui-type none --no-gpu-telemetry "
        f"--tokenizer {SMOLLM}"
    )
    with both(SMOLLM, PACED) as frontends:
        for name, frontend in zip(("ours", "Dynamo"), frontends, strict=True):
            with tempfile.TemporaryDirectory() as folder:
                cpu_s, places = (
                    frontend.cpu_s(),
                    ["--url", f"http://127.0.0.1:{frontend.port}", "--artifact-dir", folder],
                )
                done = subprocess.run([TOOLS / "aiperf", *options.split(), *places], capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
                report = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
            requests, length, gap = (
                report[key]["avg"] for key in ("request_count", "output_sequence_length", "inter_token_latency")
            )
            cost_us = (frontend.cpu_s() - cpu_s) / (requests * length) * 1e6
            print(f"aiperf, {name}: {requests:.0f} answers, {gap:.1f} ms between tokens, {cost_us:.1f} µs a token")


def gateway():
    prose = Prose()
    with deployment() as backend, deployment() as ours, deployment() as theirs, deployment() as metrics:
        model = ["out=sim", ModelSource.find(SMOLLM).folder, "--model-name=m", "--", "--speedup", PACED]
        backend.start(*backend.commutator, "in=http", "--http-port", backend.port, *model)
        backend.wait_for_line("Ready: ")
        url = f"http://127.0.0.1:{backend.port}"
        # Our frontend and the worker that wraps the server are two processes. Both count, on the one core.
        own = pinned(ours, [*ours.commutator, "in=http", f"out={url}", "--http-port", ours.port])
        flags = f"--host 127.0.0.1 --port {theirs.port} --prometheus-host 127.0.0.1 --prometheus-port {metrics.port}"
        smg = pinned(theirs, [TOOLS / "smg", "launch", "--worker-urls", url, "--log-level", "warn", *flags.split()])
        ours.wait_for_line("Ready: ")
        theirs.wait_until_listed()
        time.sleep(2)
        sides = [Frontend([one, *one.children()], side.port) for one, side in ((own, ours), (smg, theirs))]
        compare("smg, streamed token (µs)", sides, 3, lambda: [chat(prose.take(30), 200) for _ in range(64)], per_token)
        compare("smg, short request (ms)", sides, 3, lambda: [chat(prose.take(12), 1) for _ in range(200)], per_request)


if __name__ == "__main__":
    leave_the_frontends_core()
    for case in (aiperf, gateway):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            case()

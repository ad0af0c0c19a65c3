import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import wait_for


@pytest.mark.timeout(400)
def test_workers_follow_the_load_down_to_none_and_no_request_fails(start, tiny):
    engine = ("--", "--max-sequences", 2)
    server = start("serve", "out=sim", tiny.folder, "--workers", "0:2", "--ttft-ms", 300, "--http-port", 0, *engine)
    busy = threading.Event()

    def ask():
        return server.client.completions.create(model="tiny", prompt="a", max_tokens=40).choices[0].text

    def keep_asking():
        while busy.is_set():
            assert ask() == expected

    expected = ask()
    busy.set()
    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(keep_asking) for _ in range(8)]
        try:
            wait_for(lambda: server.workers() == 2 or any(client.done() for client in clients), 120)
        finally:
            busy.clear()
        for client in clients:
            client.result()
    # A trickle, so that requests are in flight while a worker drains.
    wait_for(lambda: ask() != expected or "Scaling to 1 workers" in server.log, 200)
    assert ask() == expected
    wait_for(lambda: not server.descendants(0), 120)
    assert (server.models(), server.workers()) == (["tiny"], 0)
    assert ask() == expected
    assert [line.partition("Scaling to ")[2][0] for line in server.log.splitlines() if "Scaling" in line] == list(
        "2101"
    )

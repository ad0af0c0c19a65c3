"""SIGKILL for each kind of worker, under a load that keeps some request at every stage."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.commands import free_ports, worker_metric
from tests.support.media import asking, picture, write_image_model
from tests.support.shared_memory import left_in_shared_memory
from tests.support.waiting import wait_for

COLOURS = [(red, 0, blue) for red in range(0, 250, 25) for blue in range(0, 250, 50)]


def test_no_request_is_lost_and_nothing_is_left(start, tmp_path):
    model, status_port = write_image_model(tmp_path / "model"), free_ports(6)
    roles = ("--workers", 2, "--prefill-workers", 2, "--encode-workers", 2, "--split", "always")
    server = start(
        "serve", model, *roles, "--http-port", 0, "--status-port", status_port, "--", "--kv-cache-blocks", 64
    )

    def ask(number):
        # A new file with the same pixels each time, so that no cache hides a stage.
        image = picture(COLOURS[number % len(COLOURS)]) + str(number).encode()
        response = server.client.chat.completions.create(
            model="model", messages=asking(image, "What is it?"), temperature=0, max_tokens=8
        )
        return response.choices[0].message.content

    expected = list(map(ask, range(len(COLOURS))))
    numbers, answered, done = itertools.count(len(COLOURS)), [], threading.Event()

    def keep_asking():
        while not done.is_set():
            number = next(numbers)
            assert ask(number) == expected[number % len(COLOURS)]
            answered.append(number)

    def pids(worker):
        return re.findall(rf"Worker {worker} is up, with pid (\d+)", server.log)

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(keep_asking) for _ in range(8)]
        try:
            for worker in (4, 2, 0, None):
                goal = len(answered) + 30
                wait_for(lambda: len(answered) > goal or any(client.done() for client in clients), 120)  # noqa: B023
                if worker is not None:
                    psutil.Process(int(pids(worker)[-1])).kill()
        finally:
            done.set()
        for client in clients:
            client.result()

    wait_for(lambda: all(len(pids(worker)) == 2 for worker in (0, 2, 4)), 180)
    for worker in range(4):
        wait_for(lambda: worker_metric(status_port + worker, "kv_used_blocks") == 0)  # noqa: B023
    assert worker_metric(status_port + 1, 'prompt_tokens_total{source="transfer"}') > 0
    assert not left_in_shared_memory(server.descendants())

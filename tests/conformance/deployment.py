import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from commutator.engines.common.servers.process import free_port
from tests.support.commands import Command, environment_in, free_ports, worker_metric


class Deployment:
    def __init__(self, subject, folder, *extra):
        self.subject = subject
        self._folder = Path(folder)
        self._environment = environment_in(folder) | subject.variables()
        self._port, self._status_port = free_port(), free_ports(4)
        self.server = None
        self.start_server()
        flags = ["--model-name", "m", "--http-port", 0, "--status-port", self._status_port, *extra]
        self.command = self._start([subject.bin / "commutator", "serve", *flags], subject.arguments, "commutator")

    def _start(self, start, line, name):
        program, *arguments = *start, *shlex.split(line.replace("{port}", str(self._port)))
        return Command(arguments, self._folder / f"{name}.log", self._environment, program=program)

    def start_server(self):
        if self.subject.server:
            self.server = self._start([], self.subject.server, "server")

    def chat(self, text, **options):
        standard = {name: options.pop(name) for name in ("stream", "stream_options") if name in options}
        return self.command.client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": text}],
            extra_body={"temperature": 0, **options},
            **standard,
        )

    def metric(self, name, worker=0):
        return worker_metric(self._status_port + worker, name)

    def prompt_tokens(self, worker=0):
        sources = ("computed", "cache", "transfer")
        return {source: self.metric(f'prompt_tokens_total{{source="{source}"}}', worker) for source in sources}

    def engine_processes(self):
        if self.server:
            return [psutil.Process(self.server.process.pid), *self.server.descendants(0)]
        return self.command.ready().descendants()

    def end(self):
        for command in (self.command, self.server):
            if command:
                command.end()


@contextmanager
def deployed(subject, *extra):
    # Not pytest's folder, whose path is too long for the engines' Unix sockets.
    with tempfile.TemporaryDirectory() as folder:
        deployment = Deployment(subject, folder, *extra)
        try:
            yield deployment
        finally:
            deployment.end()

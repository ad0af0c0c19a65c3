import subprocess

import pytest

from tests.support.commands import COMMUTATOR, Command, environment_in


@pytest.fixture
def environment(tmp_path):
    return environment_in(tmp_path)


@pytest.fixture
def start(tmp_path, environment):
    commands = []

    def start(*arguments, prefix=()):
        commands.append(Command(arguments, tmp_path / f"{len(commands)}.log", environment, prefix))
        return commands[-1]

    yield start
    for command in commands:
        command.end()


@pytest.fixture
def run(environment):
    def run(*arguments, stdin=""):
        command = [COMMUTATOR, *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment, timeout=120)

    return run

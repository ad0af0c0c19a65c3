import pytest

from tests.conformance.deployment import deployed
from tests.conformance.subjects import SUBJECTS


def pytest_generate_tests(metafunc):
    """Each test runs on the engines that can do what it needs."""
    if "engine" in metafunc.fixturenames:
        heavy = metafunc.config.getoption("--heavy-engines")
        subjects = [subject for subject in SUBJECTS if bool(subject.peer) == heavy]
        metafunc.parametrize("engine", subjects, ids=lambda subject: subject.name, indirect=True, scope="module")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if item.get_closest_marker("heavy"):
            return config.getoption("--heavy-engines")
        needs = item.get_closest_marker("needs")
        return not needs or set(needs.args) <= item.callspec.params["engine"].can

    items[:] = filter(applies, items)


@pytest.fixture(scope="module")
def engine(request):
    with deployed(request.param.supplied(request)) as deployment:
        deployment.command.ready()
        yield deployment

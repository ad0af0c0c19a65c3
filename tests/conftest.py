import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from commutator.model.source import ModelSource
from tests.support.models import SMOLLM, write_tiny_folder
from tests.support.stack import open_stack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Tests must never join a cluster that the developer's shell points at.
for name in [name for name in os.environ if name.startswith(("ETCD_", "NATS_", "COMMUTATOR_"))]:
    del os.environ[name]
# Triton reads this when it is first imported, which any test that loads a model may cause.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--heavy-engines", action="store_true", help="the engines that `make test-engines` sets up")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure, so that a missing server cannot hide its tests."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"In CI nothing may be skipped. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def smollm():
    """The real model's small files."""
    return ModelSource.find(SMOLLM)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with no weights, whose tokenizer has one token for each byte."""
    return ModelSource.find(str(write_tiny_folder(tmp_path_factory.mktemp("models") / "tiny")))


@pytest.fixture
async def stack():
    async with open_stack() as stack:
        yield stack

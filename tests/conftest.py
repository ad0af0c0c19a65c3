import pytest
from hypothesis import HealthCheck, settings

from commutator.model.source import ModelSource
from tests.support.models import SMOLLM, write_tiny_folder
from tests.support.stack import open_stack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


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

import pytest

from tests.processor.worker.shop import Shop
from tests.support.serving import Deployment


@pytest.fixture
def deployment(settings, tmp_path):
    with Deployment(settings, tmp_path) as deployment:
        yield deployment


@pytest.fixture
def shop(deployment):
    """`shop(partitions, **source_settings)` makes a source with a model "m", which is not published yet."""
    return lambda *arguments, **settings: Shop(deployment, *arguments, **settings)

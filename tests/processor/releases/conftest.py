import pytest

from tests.processor.releases.deployment import Deployment


@pytest.fixture
def deployment(settings, new_topic, tmp_path):
    return Deployment(settings, new_topic(2), tmp_path)

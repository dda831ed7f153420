from concurrent.futures import ThreadPoolExecutor

import pytest

from f3.processor.serving.app import Guards
from f3.processor.serving.server import Endpoint, Server
from tests.support.serving import Deployment


class Served(Deployment):
    def serve(self, *models, endpoint=Endpoint(), guards=Guards(30), **options):  # noqa: B008
        """A real server on a thread of this process, once it is ready."""
        server, thread = Server(self.settings, models, endpoint, guards, **options), ThreadPoolExecutor(1)
        outcome = thread.submit(server.run)
        self.callback(outcome.result)
        self.callback(server.stop)
        why_not = server.replica.why_not_ready
        self.until(lambda: (outcome.done() and outcome.result()) or not why_not(30), lambda: why_not(30))
        return server


@pytest.fixture
def deployment(settings, tmp_path):
    with Served(settings, tmp_path) as deployment:
        yield deployment

"""The order of the queue: by when a request came, less a head start for impact, plus a handicap for risk.

Both are bounded, so a request ages ahead of any that comes `MAX_OVERTAKE_SECONDS` after it.
"""

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact
from f3.processor.releases.review.live_catalogue import LiveCatalogue

SECONDS_PER_IMPACT = 10  # The author's impact= is 0 to 10.
SECONDS_PER_MODEL = 5
MAX_MODELS = 10
SECONDS_PER_RISK = 30
MAX_OVERTAKE_SECONDS = 10 * SECONDS_PER_IMPACT + MAX_MODELS * SECONDS_PER_MODEL + 2 * SECONDS_PER_RISK


def rank(artifact: Artifact, queued_ms: int, serving: LiveCatalogue) -> float:
    """Lower goes first."""
    if isinstance(artifact, FeatureArtifact):
        live = serving.live.get(artifact.name)
        models = len(serving.pinning(artifact.name)) + len(serving.listless)
        risk = 0 if live is None or live.graph == artifact.graph else 2 if models else 1
    else:
        models, risk = 1, 2 if artifact.name in serving.models else 0
    head_start = artifact.impact * SECONDS_PER_IMPACT + min(models, MAX_MODELS) * SECONDS_PER_MODEL
    return queued_ms / 1000 - head_start + risk * SECONDS_PER_RISK

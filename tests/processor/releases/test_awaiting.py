"""What `f3 publish` waits for, and versions that need not wait for history."""

import json

import pytest

import f3
from f3.artifacts.errors import F3Error
from f3.processor.releases.commands.history import history_of
from f3.processor.releases.commands.rollbacks import rollback
from tests.processor.releases.deployment import outcomes, report
from tests.support import serving

MODEL = "f3.Model('ranker', [f3.Feature('count', hour.count())], on=ads)\n"


def test_every_event_sent_after_a_publish_gets_a_vector_from_its_model(deployment, cli):
    cli.run("publish", deployment.file(MODEL))
    with serving.Deployment(deployment.settings, cli.folder) as served:
        served.start()
        deployment.send(5000)
        served.vectors(5000, "ranker")
        fresh = "f3.Model('fresh', [f3.Feature('all', ads.by().window('7d').count())], on=ads)"
        assert cli.run("publish", deployment.file(MODEL + fresh)).stdout.endswith("2 released, 2 unchanged\n")
        deployment.send(50, user="u1")
        assert sorted(vector["all"] for vector in served.vectors(50, "fresh").values()) == list(range(5001, 5051))


def test_a_publish_says_what_is_still_warming_after_its_timeout_and_never_waits_for_what_is_cold(deployment, cli):
    file, warming = deployment.file(MODEL), {"catalogue_offset": 1000, "warming": ("count@1",)}
    report(deployment, "slow", **warming)
    late = cli.run("publish", file, "--timeout", 0.2)
    assert "yet to switch: slow" in late.stderr and late.stdout.splitlines()[-1].startswith("warming   count: ")
    report(deployment, "slow", **warming, cold={"count@1": "it is whole in 3d"})
    cold = cli.run("publish", file, "--json", "--timeout", 10_000)
    assert not cold.stderr and [one["name"] for one in json.loads(cold.stdout)["not_live"]] == ["count"]


def test_accepting_a_cold_start_releases_the_same_content_again_and_moves_only_that_publishs_models(deployment):
    ranker, theirs = deployment.model(deployment.spend()), deployment.model("spend", name="theirs")
    deployment.release(ranker, theirs)
    assert set(outcomes(deployment.release(ranker, accept_cold=["spend"])).values()) == {"released"}
    for options in ({"accept_cold": ["spend"]}, {}):
        assert set(outcomes(deployment.release(ranker, **options)).values()) == {"unchanged"}
    deployment.release(theirs)
    assert (deployment.pins(), deployment.pins("theirs")) == (["spend@2"], ["spend@1"])
    first, second = deployment.catalogue().versions["spend"].values()
    assert second.release.accepts_cold and b"accepts_cold" not in first.to_json()
    assert not deployment.feature_set().models["ranker"].release.accepts_cold
    assert [entry.change for entry in history_of(deployment.catalogue(), "spend")] == ["new", "may start cold"]
    with pytest.raises(F3Error, match="no feature 'spent' for --accept-cold; did you mean 'spend'"):
        deployment.publish(ranker, accept_cold=["spent"])


def test_a_rollback_can_accept_a_cold_start_at_once_or_afterwards(deployment, cli):
    deployment.release(deployment.spend(), f3.Model("all", on=f3.Source("other", time="ts", fields={})))
    deployment.release(deployment.spend(2))
    deployment.release(deployment.spend(2), accept_cold=["spend"])
    [restored] = rollback(deployment.settings, "spend").artifacts
    assert (restored.release.restores, restored.accepts_cold) == (1, False)
    cli.run("rollback", "spend", "--to", 1, "--accept-cold")
    assert deployment.catalogue().versions["spend"][5].accepts_cold
    deployment.release(f3.Model("all", on=f3.Source("other", time="ts", fields={}), owner="us"))
    with pytest.raises(F3Error, match="is for features"):
        rollback(deployment.settings, "all", accept_cold=True)

import pytest

import f3
from f3.artifacts.dsl.loading import compile_all
from f3.artifacts.dsl.local import local_feature_set
from f3.processor.releases.commands.history import history_of
from tests.processor.releases.deployment import FIELDS, Deployment
from tests.support.brokers import fresh_settings


@pytest.fixture
def staging(deployment):
    return Deployment(fresh_settings(deployment.settings.bootstrap_servers), deployment.topic, deployment.folder)


def content_id(deployment, name):
    return history_of(deployment.catalogue(), name)[-1].content_id


def test_a_content_id_pins_that_computation_whatever_its_version(deployment, cli):
    cents = deployment.spend(100)
    pin = f"spend#{cents.compile().content_id}"
    deployment.release(deployment.spend())
    assert f"it waits for {pin}" in deployment.publish(deployment.model(pin))["ranker"].reason
    deployment.release(cents)
    deployment.release(deployment.spend(3), accept_shift="thirds")
    deployment.release(deployment.model(pin), deployment.model(pin, name="later"))
    assert deployment.pins() == deployment.pins("later") == ["spend@2"]
    assert pin.partition("#")[2] in cli.run("history", "spend").stdout.splitlines()[2].split()
    for feature, problems in ((cents, 0), (deployment.spend(), 1)):
        assert len(local_feature_set(compile_all([feature, deployment.model(pin)]))[1]) == problems


def test_a_model_is_promoted_with_the_very_features_that_it_pins_and_through_the_checks(deployment, staging, cli):
    promote = ["promote", "ranker", "--from", staging.settings.namespace]
    deployment.send(1000)
    for factor in (1, 2, 3):
        staging.release(staging.spend(factor))
    trial = f3.Feature("theirs", staging.source(FIELDS | {"size": int}).price)
    staging.release(staging.model("spend@2", staging.spend(5, "other"), key="user"), trial)
    cli.run(*promote, "--dry-run")
    assert not deployment.live()
    cli.run(*promote)
    assert (deployment.pins(), deployment.live().keys()) == (["spend@1", "other@1"], {"spend", "other"})
    assert content_id(deployment, "ranker") == content_id(staging, "ranker")
    assert deployment.catalogue().registered[deployment.topic].fields.keys() == {"user", "price"}
    assert cli.run(*promote).stdout == "3 unchanged\n"

    staging.release(staging.model("spend@3", "other", key="user"), accept_shift="retrained")
    assert "failed the shadow run" in cli.run(*promote, code=1).stdout
    assert deployment.pins() == ["spend@1", "other@1"]
    cli.run(*promote, "--accept-shift", "retrained")
    assert deployment.pins() == ["spend@2", "other@1"]
    assert content_id(deployment, "ranker") == content_id(staging, "ranker")


def test_a_promotion_takes_another_clusters_settings_from_a_file_and_names_its_mistakes(deployment, staging, cli):
    staging.release(staging.model(staging.spend()))
    (cli.folder / "staging.properties").write_text(f"bootstrap.servers={staging.settings.bootstrap_servers}")
    there = ["--from", staging.settings.namespace, "--from-kafka-config", "staging.properties"]
    assert "did you mean 'ranker'?" in cli.run("promote", "rankr", *there, code=1).stderr
    assert "also the namespace" in cli.run("promote", "ranker", "--from", deployment.settings.namespace, code=1).stderr
    cli.run("promote", "ranker", *there)
    assert deployment.pins() == ["spend@1"]

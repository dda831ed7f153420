import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

import f3
from f3.artifacts.errors import F3Error
from f3.processor.kafka import clients
from f3.processor.releases.commands.history import history_of
from f3.processor.releases.commands.rollbacks import retire, rollback
from f3.processor.releases.commands.workers import await_switch
from f3.processor.releases.queue.catalogue_writer import CatalogueWriter
from tests.processor.releases.deployment import FIELDS, outcomes, report
from tests.support.waiting import PATIENCE_SECONDS, wait_until

ACCEPTED = {"accept_shift": "cents"}


def test_a_rollback_moves_back_the_models_that_had_moved_and_names_the_others(deployment, cli):
    deployment.release(deployment.model(deployment.spend()), deployment.model("spend", name="stayed"))
    cents = deployment.model(deployment.spend(100))
    deployment.release(cents, deployment.model("spend", name="newcomer"), **ACCEPTED)
    told = json.loads(cli.run("rollback", "spend", "--json").stdout)
    assert (told["version"], told["restores"], told["moved"], told["unmoved"]) == (3, 1, ["ranker"], ["newcomer"])
    assert [deployment.pins(name) for name in ("ranker", "stayed", "newcomer")] == [
        ["spend@3"],
        ["spend@1"],
        ["spend@2"],
    ]

    verdicts = deployment.publish(cents, **ACCEPTED)
    assert outcomes(verdicts) == {"spend": "rejected", "ranker": "unchanged"}
    assert "rolled it back to version 1" in verdicts["spend"].reason
    assert set(outcomes(deployment.publish(deployment.model(deployment.spend()))).values()) == {"unchanged"}
    assert [entry.change for entry in history_of(deployment.catalogue(), "ranker")] == [
        "new",
        "moved to spend@2",
        "moved to spend@3",
    ]


def test_a_routine_publish_does_not_undo_the_rollback_of_a_model(deployment):
    deployment.release(deployment.model(deployment.spend()))
    deployment.release(deployment.model(deployment.spend(100)), **ACCEPTED)
    rollback(deployment.settings, "ranker")
    wider = deployment.model(deployment.spend(100), deployment.spend(name="more"))
    assert "--upgrade" in deployment.release(wider, **ACCEPTED)["ranker"].notes[0]
    assert deployment.pins() == ["spend@1", "more@1"]
    deployment.release(wider, upgrade=["spend"], **ACCEPTED)
    assert deployment.pins() == ["spend@2", "more@1"]


def test_the_rollback_of_a_model_does_not_bring_back_a_feature_that_was_rolled_back(deployment):
    deployment.release(deployment.model(deployment.spend()))
    deployment.release(deployment.model(deployment.spend(100)), **ACCEPTED)
    rollback(deployment.settings, "spend")
    rollback(deployment.settings, "ranker")
    assert deployment.pins() == ["spend@1"]
    rollback(deployment.settings, "ranker", to=2)
    assert deployment.pins() == ["spend@2"]


def test_each_rollback_goes_further_back_until_there_is_nothing_left(deployment):
    for factor in (1, 2, 3):
        deployment.release(deployment.spend(factor))
    restored = [rollback(deployment.settings, "spend").artifacts[0].release.restores for _ in range(2)]
    assert restored == [2, 1]
    for name, to, complaint in (
        ("spend", None, "no earlier version; name one"),
        ("spend@1", None, "with --to"),
        ("spend", 1, "equals version 1"),
        ("spend", 9, "no version 9"),
        ("spnd", None, "did you mean 'spend'"),
    ):
        with pytest.raises(F3Error, match=complaint):
            rollback(deployment.settings, name, to)
    assert rollback(deployment.settings, "spend", 3).artifacts[0].digest == deployment.spend(3).compile().digest


def test_a_rollback_whose_answer_is_lost_goes_back_once(deployment, monkeypatch):
    for factor in (1, 2, 3):
        deployment.release(deployment.spend(factor))
    commit = CatalogueWriter.commit
    monkeypatch.setattr(CatalogueWriter, "commit", lambda *arguments: commit(*arguments) and False)
    rollback(deployment.settings, "spend")
    assert deployment.live() == {"spend": 4}


def test_a_rollback_works_after_compaction_and_survives_the_next(deployment):
    deployment.topics.ensure()
    eager = {"segment.ms": "50", "min.cleanable.dirty.ratio": "0.001"}
    changes = [ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET) for name, value in eager.items()]
    topics = (deployment.topics.artifacts, deployment.topics.releases)
    admin = clients.admin(deployment.settings)
    for reply in admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=changes) for topic in topics]
    ).values():
        reply.result()

    def compact(mark):
        for topic in topics:
            deployment.write(topic, (mark, None), (mark, None))
            wait_until(
                lambda topic=topic: deployment.write(topic, ("roll", None)) and deployment.keys(topic).count(mark) < 2,
                interval=0.1,
            )

    deployment.release(deployment.model(deployment.spend()))
    deployment.release(deployment.model(deployment.spend(100)), **ACCEPTED)
    compact("first")
    rollback(deployment.settings, "spend")
    compact("second")
    assert deployment.feature_set().live["spend"].digest == deployment.spend().compile().digest
    assert deployment.pins() == ["spend@3"]
    assert deployment.states() == {"spend": "live", "ranker": "live"}
    assert outcomes(deployment.publish(deployment.spend(100), **ACCEPTED)) == {"spend": "rejected"}


def test_a_rollback_is_awaited_until_every_running_worker_serves_it(deployment):
    deployment.release(deployment.spend(1))
    deployment.release(deployment.spend(2))
    offset = rollback(deployment.settings, "spend").offset
    report(deployment, "quick", offset)
    report(deployment, "dead", 0, at_ms=1)
    for slow in ({"catalogue_offset": offset - 1}, {"catalogue_offset": offset, "warming": ("spend@3",)}):
        report(deployment, "slow", **slow)
        with pytest.raises(F3Error, match="yet to switch: slow;"):
            await_switch(deployment.settings, offset, 0.1, ["spend@3"])
    with ThreadPoolExecutor(1) as thread:
        switched = thread.submit(await_switch, deployment.settings, offset, PATIENCE_SECONDS, ["spend@3"])
        report(deployment, "slow", offset)
        assert [worker.worker for worker in switched.result()] == ["quick", "slow"]


def test_a_feature_in_use_cannot_be_retired_and_a_retired_one_stays_so(deployment, cli):
    both = [deployment.model(deployment.spend(), name=name) for name in ("ranker", "fraud")]
    deployment.release(*both, deployment.model(name="all"))
    assert "spend is in use by fraud, ranker;" in cli.run("retire", "spend", code=1).stderr
    for name in ("ranker", "fraud", "spend"):
        retire(deployment.settings, name)
    assert set(outcomes(deployment.publish(*both)).values()) == {"rejected"}
    assert (deployment.live(), set(deployment.feature_set().models)) == ({}, {"all"})
    with pytest.raises(F3Error, match="spend, which is retired"):
        rollback(deployment.settings, "ranker")
    rollback(deployment.settings, "spend")
    rollback(deployment.settings, "ranker")
    assert (deployment.live(), deployment.pins()) == ({"spend": 3}, ["spend@1"])


def test_a_version_cannot_be_restored_over_a_field_that_others_now_read_differently(deployment):
    deployment.release(deployment.spend())
    retire(deployment.settings, "spend")
    cents = deployment.source(FIELDS | {"price": int})
    deployment.release(f3.Feature("cents", cents.price + 0))
    with pytest.raises(F3Error, match="registered as int"):
        rollback(deployment.settings, "spend")
    assert deployment.live() == {"cents": 1}


def test_retiring_clears_a_waiting_model_and_a_rejected_name(deployment):
    deployment.publish(deployment.model("spend"), f3.Feature("broken", 3))
    assert retire(deployment.settings, "ranker").withdrawn == 1
    retire(deployment.settings, "broken")
    deployment.release(deployment.spend())
    assert deployment.states() == {"spend": "live"}


def test_a_namespace_with_nothing_in_it_is_named(deployment):
    with pytest.raises(F3Error, match="check F3_NAMESPACE"):
        rollback(deployment.settings, "spend")

import f3
from f3.processor.releases.commands.rollbacks import retire
from tests.processor.releases.deployment import outcomes


def test_another_teams_change_moves_a_pin_only_on_upgrade(deployment):
    deployment.send(1000)
    deployment.release(deployment.spend(), deployment.model("spend"), deployment.model("spend@1", name="by_hand"))
    deployment.release(deployment.spend(1.001))
    assert outcomes(deployment.publish(deployment.model("spend"))) == {"ranker": "unchanged"}
    assert deployment.pins() == ["spend@1"]
    verdicts = deployment.release(
        deployment.model("spend"), deployment.model("spend@1", name="by_hand"), upgrade=["spend"]
    )
    assert verdicts["ranker"].figures[0].rows == 1000
    assert (deployment.pins(), deployment.pins("by_hand")) == (["spend@2"], ["spend@1"])


def test_a_model_follows_the_features_of_its_own_files(deployment):
    deployment.release(deployment.model(deployment.spend()))
    deployment.release(deployment.model(deployment.spend(owner="growth"), deployment.spend(2, "double")))
    assert deployment.pins() == ["spend@2", "double@1"]


def test_a_model_keeps_the_last_good_version_of_a_feature_that_fails(deployment):
    deployment.release(deployment.model(deployment.spend(), deployment.spend(2, "shifty")))
    broken = f3.Feature("spend", deployment.hour.sum(deployment.ads.prise))
    verdicts = deployment.publish(deployment.model(broken, deployment.spend(200, "shifty"), deployment.spend(3, "new")))
    assert outcomes(verdicts) == {"spend": "rejected", "shifty": "rejected", "new": "released", "ranker": "released"}
    assert deployment.pins() == ["spend@1", "shifty@1", "new@1"]
    assert "shifty@1" in verdicts["ranker"].notes[0]


def test_a_model_waits_for_a_feature_and_is_released_by_the_publish_that_brings_it(deployment, cli):
    path = deployment.file("f3.Model('ranker', ['spend', 'later'], on=ads)")
    assert "waiting   ranker: it waits for spend, later" in cli.run("publish", path, code=1).stdout
    deployment.release(deployment.spend())
    assert deployment.states() == {"spend": "live", "ranker": "waiting"}
    deployment.release(deployment.spend(2, "later"))
    assert deployment.pins() == ["spend@1", "later@1"]
    assert deployment.states()["ranker"] == "live"


def test_a_later_publish_replaces_a_waiting_model(deployment):
    assert outcomes(deployment.publish(deployment.model("later"))) == {"ranker": "waiting"}
    deployment.release(deployment.model(deployment.spend()))
    deployment.release(deployment.spend(2, "later"))
    assert deployment.pins() == ["spend@1"]
    assert set(deployment.states().values()) == {"live"}


def test_a_stale_checkout_moves_no_pin_back_and_drops_no_column(deployment):
    first = deployment.spend()
    deployment.release(deployment.model(first))
    deployment.release(deployment.model(deployment.spend(owner="growth")))
    assert outcomes(deployment.publish(deployment.model(first))) == {"spend": "rejected", "ranker": "unchanged"}
    assert deployment.pins() == ["spend@2"]

    deployment.release(deployment.model(deployment.spend(owner="ads"), deployment.spend(2, "double")))
    verdicts = deployment.publish(deployment.model(first))
    assert "repeats version 2" in verdicts["ranker"].reason
    assert deployment.pins() == ["spend@3", "double@1"]
    deployment.release(deployment.model("spend"), revert=["ranker"], accept_shift="unused")
    assert deployment.pins() == ["spend@3"]


def test_a_new_model_can_pin_an_older_version_but_not_a_retired_or_unservable_feature(deployment):
    elsewhere = f3.Source("elsewhere", time="ts", fields={"size": int})
    deployment.release(deployment.spend(), deployment.spend(name="gone"), f3.Feature("size", elsewhere.size + 1))
    deployment.release(deployment.spend(2))
    retire(deployment.settings, "gone")
    pins = {"older": "spend@1", "future": "spend@3", "retired": "gone", "unservable": "size"}
    verdicts = deployment.publish(*(deployment.model(pin, name=name) for name, pin in pins.items()))
    assert outcomes(verdicts) == {
        "older": "released",
        "future": "waiting",
        "retired": "rejected",
        "unservable": "rejected",
    }
    assert set(deployment.feature_set().features) == {"spend@1", "spend@2", "size@1"}


def test_a_model_with_no_list_comes_after_the_features_that_are_published_with_it(deployment):
    deployment.send(10)
    deployment.release(deployment.model(impact=10), deployment.spend(impact=0))
    assert deployment.keys(deployment.topics.artifacts)[1:] == ["feature/spend@1", "model/ranker@1"]

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import f3
from f3.artifacts.errors import F3Error
from f3.processor.releases.commands.rollbacks import retire
from tests.processor.releases.deployment import FIELDS, outcomes


def test_each_definition_has_its_own_verdict_and_any_failure_exits_1(deployment, cli):
    good = deployment.file(
        "clicks = f3.Feature('clicks', hour.count())\n"
        "f3.Feature('typo', hour.sum(ads.prise))\n"
        "f3.Model('ranker', [clicks], on=ads)"
    )
    unimportable = deployment.file("import no_such_module", "other.py")
    lines = cli.run("publish", good, unimportable, code=1).stdout.splitlines()
    assert "other.py:4: the file does not import" in lines[0]
    assert "typo" in lines[1] and "features.py:5" in lines[1] and "did you mean 'price'?" in lines[1]
    assert lines[2:] == ["released  clicks@1", "released  ranker@1", "2 rejected, 2 released"]
    assert deployment.states() == {"clicks": "live", "ranker": "live", "typo": "rejected"}

    good.write_text(good.read_text().replace("prise", "price"))
    report = json.loads(cli.run("publish", good, "--json").stdout)
    assert report["counts"] == {"unchanged": 2, "released": 1}
    assert set(deployment.states().values()) == {"live"}


def test_a_name_that_is_not_text_fails_alone(deployment):
    verdicts = deployment.publish(deployment.spend(name="caf\udce9"), deployment.spend())
    assert outcomes(verdicts) == {r"caf\udce9": "rejected", "spend": "released"}


def test_publishing_unchanged_files_writes_nothing(deployment):
    model = deployment.model(deployment.spend())
    deployment.release(model)
    before = deployment.keys(deployment.topics.artifacts), deployment.keys(deployment.topics.releases)
    assert outcomes(deployment.publish(model)) == {"spend": "unchanged", "ranker": "unchanged"}
    assert (deployment.keys(deployment.topics.artifacts), deployment.keys(deployment.topics.releases)) == before


def test_a_publish_with_no_events_to_try_loads_no_kernels(deployment, cli):
    path = deployment.file("f3.Feature('clicks', hour.count())")
    process = cli.spawn([sys.executable, "-X", "importtime", "-m", "f3", "publish", path])
    assert process.wait() == 0
    assert "f3.processor.releases.checks.trials" in process.log and " numba\n" not in process.log


def test_a_stale_checkout_cannot_revert_a_newer_version_unless_it_says_so(deployment):
    deployment.release(deployment.spend(1))
    deployment.release(deployment.spend(2))
    for stale in (deployment.spend(1), deployment.spend(1, description="only this line is new")):
        verdict = deployment.publish(stale)["spend"]
        assert (verdict.outcome, verdict.version) == ("rejected", 2)
        assert "repeats version 1" in verdict.reason and "--revert spend" in verdict.reason
    assert deployment.release(deployment.spend(1), revert=["spend"])["spend"].version == 3


def test_racing_publishers_all_get_a_version_of_their_own(deployment):
    deployment.release(deployment.spend(1))
    racers = [deployment.spend(factor) for factor in range(2, 8)]
    with ThreadPoolExecutor(len(racers)) as threads:
        verdicts = list(threads.map(lambda feature: deployment.release(feature)["spend"], racers))
    versions = deployment.catalogue().versions["spend"]
    assert [versions[verdict.version].digest for verdict in verdicts] == [one.compile().digest for one in racers]
    keys = [key for key in deployment.keys(deployment.topics.artifacts) if key.startswith("feature/")]
    assert keys == [f"feature/spend@{version}" for version in range(1, 8)]
    queued = [key.split("/")[1] for key in deployment.keys(deployment.topics.releases) if key.startswith("request/")]
    assert [one.submission for one in sorted(verdicts, key=lambda one: one.version)] == list(dict.fromkeys(queued))[1:]


def test_features_and_models_share_one_namespace(deployment):
    deployment.release(deployment.spend(), deployment.model(name="all"))
    verdicts = deployment.publish(deployment.model(name="spend"), deployment.spend(name="all"))
    assert "live feature" in verdicts["spend"].reason and "live model" in verdicts["all"].reason
    assert "is a model" in deployment.publish(deployment.model("all"))["ranker"].reason


def test_a_field_can_be_added_by_a_publish_that_changes_no_feature(deployment):
    deployment.release(deployment.spend())
    wider = deployment.source(FIELDS | {"device": str})
    same = f3.Feature("spend", wider.by("user").window("1h").sum(wider.price) * 1)
    assert outcomes(deployment.publish(same)) == {"spend": "unchanged"}
    assert deployment.feature_set().sources[deployment.topic].fields["device"] == "str"


@pytest.mark.parametrize(
    ("declaration", "complaint"),
    [({"fields": FIELDS | {"price": int}}, "registered as float"), ({"grace": "5m"}, "registered with grace='1h'")],
)
def test_a_conflicting_declaration_fails_alone_until_nothing_reads_the_old_one(deployment, declaration, complaint):
    deployment.release(deployment.spend())
    other = deployment.source(**declaration)
    conflicting = f3.Feature("top", other.by("ad").window("1h").max(other.price))
    verdicts = deployment.publish(conflicting, deployment.spend(name="fine"))
    assert outcomes(verdicts) == {"top": "rejected", "fine": "released"}
    assert complaint in verdicts["top"].reason and "spend" in verdicts["top"].reason
    retire(deployment.settings, "spend")
    retire(deployment.settings, "fine")
    assert "anew" in deployment.release(conflicting)["top"].notes[0]
    assert deployment.feature_set().sources[deployment.topic] == conflicting.specs[0]


def test_of_two_declarations_of_one_new_field_in_one_publish_the_first_stands(deployment):
    deployment.release(deployment.spend())
    sources = [deployment.source(FIELDS | {"size": kind}) for kind in (int, float)]
    features = [f3.Feature(f"size{at}", source.size + 1) for at, source in enumerate(sources)]
    assert outcomes(deployment.publish(*features)) == {"size0": "released", "size1": "rejected"}
    assert deployment.live() == {"spend": 1, "size0": 1}


def test_the_field_that_a_model_looks_features_up_by_cannot_be_changed_under_it(deployment):
    def requests(**fields):
        return f3.Source(f"{deployment.topic}-requests", time="ts", fields={"items": [{"slot": int}]} | fields)

    deployment.release(f3.Model("ranker", [deployment.spend()], on=requests(user=str), each="items"))
    for name, source in (("retyped", requests(user=int)), ("hidden", requests(items=[{"slot": int, "user": str}]))):
        verdict = deployment.publish(f3.Model(name, on=source))[name]
        assert verdict.outcome == "rejected" and "ranker" in verdict.reason
    assert deployment.pins() == ["spend@1"]


def test_a_request_that_cannot_be_read_is_rejected_and_holds_up_nothing(deployment):
    deployment.write(
        deployment.topics.releases,
        ("request/a/garbled", b"\xff{"),
        ("request/b/future", b'{"format_version": 99}'),
        ("request", b"{}"),
        ("progress/a/garbled", b"[]"),
        (b"\xff", None),
    )
    deployment.release(deployment.spend())
    assert deployment.states() == {"spend": "live", "garbled": "rejected", "future": "rejected"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"upgrade": ["spnd"]}, "did you mean 'spend'"),
        ({"revert": ["spnd"]}, "did you mean 'spend'"),
        ({"accept_shift": " "}, "takes the reason"),
    ],
)
def test_a_mistaken_option_is_refused_before_anything_is_released(deployment, options, complaint):
    with pytest.raises(F3Error, match=complaint):
        deployment.publish(deployment.model(deployment.spend()), **options)
    assert not deployment.live()


def test_files_that_define_nothing_are_a_mistake(deployment):
    with pytest.raises(F3Error, match="define no Feature or Model"):
        deployment.publish()

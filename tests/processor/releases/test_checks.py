from functools import reduce
from operator import add

import numpy as np
import pytest

import f3
from benchmarks import ads
from f3.artifacts.dsl.loading import load
from f3.planner.compile.cost import CostTotal
from f3.processor.kafka import clients
from f3.processor.releases.checks import checks
from f3.processor.releases.checks.samples import TopicTails
from f3.processor.releases.checks.shifts import measure
from f3.processor.releases.commands import publishing
from f3.processor.releases.review import budget
from f3.processor.task import replay
from tests.processor.releases.deployment import FIELDS, outcomes


def test_the_trial_refuses_only_the_feature_whose_field_is_mostly_ill_typed(deployment):
    deployment.send(60, price="a lot")
    deployment.send(40)
    count = f3.Feature("count", deployment.hour.count())
    verdicts = deployment.publish(deployment.spend(), count)
    assert outcomes(verdicts) == {"spend": "rejected", "count": "released"}
    assert "'price' is declared as float, but 60 of its last 100 values" in verdicts["spend"].reason
    as_text = deployment.source(FIELDS | {"price": str})
    deployment.release(f3.Feature("pricey", as_text.price == "a lot"))


def test_a_source_with_no_usable_time_in_real_events_is_refused(deployment):
    deployment.send(20)
    wrong = deployment.source(time="timestamp")
    verdicts = deployment.publish(f3.Feature("count", wrong.by("user").window("1h").count()), f3.Model("all", on=wrong))
    assert all("'timestamp' is missing" in verdict.reason for verdict in verdicts.values())
    assert not deployment.catalogue().registered


def test_the_trial_remarks_on_a_feature_that_is_always_null_and_on_seconds_read_as_milliseconds(deployment):
    deployment.send(20, ts=1_767_225_600)
    misspelt = deployment.source(FIELDS | {"prise": float})
    top = f3.Feature("top", misspelt.by("user").window("1h").max(misspelt.prise))
    verdict = deployment.release(top, accept_absent=["prise"])["top"]
    assert 'time_unit="s"' in verdict.notes[0] and verdict.notes[1] == "it is null for all 20 recent events"


def test_a_field_that_no_recent_event_has_is_refused_until_its_absence_is_accepted(deployment):
    deployment.send(20, coupon=None, device={"model": "x"}, items=[], shop=None)
    more = {"prise": float, "coupon": float, "device": {"modle": str}, "items": [{"n": int}], "shop": {"size": int}}
    source = deployment.source(FIELDS | more)
    values = {"typo": source.prise, "inner": source.device.modle == "x", "null": source.coupon}
    values |= {"in_empty_list": source.items.length(), "in_null": source.shop.size, "sound": source.price}
    features = [f3.Feature(name, value) for name, value in values.items()]
    verdicts = deployment.publish(*features, f3.Model("carries", ["sound"], on=source, carry="prise"))
    reasons = {name: verdict.reason for name, verdict in verdicts.items() if not verdict.ok}
    assert reasons.keys() == {"typo", "inner", "carries"}
    assert "did you mean 'price'?" in reasons["typo"] and reasons["typo"].endswith("--accept-absent prise")
    assert "did you mean 'device.model'?" in reasons["inner"]

    assert outcomes(deployment.publish(*features[:2], accept_absent=["prise"])) == {
        "typo": "released",
        "inner": "rejected",
    }
    deployment.release(f3.Feature("typo", source.prise * 2))
    with pytest.raises(f3.F3Error, match="read no field 'pris' for --accept-absent"):
        deployment.publish(*features, accept_absent=["pris"])


def test_a_feature_that_breaks_the_engine_fails_alone_in_a_shared_trial(deployment, monkeypatch):
    run_tables = replay.run_tables

    def breaking(feature_set, tables):
        if "f5" in feature_set.live:
            raise MemoryError("no room")
        return run_tables(feature_set, tables)

    monkeypatch.setattr(replay, "run_tables", breaking)
    deployment.send(20)
    verdicts = deployment.publish(*(deployment.spend(number, f"f{number}") for number in range(1, 9)))
    assert {name: verdict.reason for name, verdict in verdicts.items() if not verdict.ok} == {
        "f5": "it failed on recent events: MemoryError: no room"
    }


def test_a_sample_is_the_tail_of_the_topic_however_it_is_skewed(settings, new_topic):
    topic, producer = new_topic(3), clients.producer(settings)
    for partition, count in ((0, 500), (1, 10)):
        for number in range(count):
            producer.produce(topic, str(number), partition=partition)
    producer.flush()
    found = [(message.partition(), int(message.value())) for message in TopicTails(settings, 100).of(topic)]
    assert found == [(0, number) for number in range(410, 500)] + [(1, number) for number in range(10)]
    assert TopicTails(settings, 100).of("no-such-topic") == []


def test_dollars_to_cents_is_refused_with_its_figures_until_the_shift_is_accepted(deployment):
    deployment.send(1000)
    deployment.release(deployment.model(deployment.spend()))
    verdict = deployment.publish(deployment.model(deployment.spend(100)))["spend"]
    [figures] = verdict.figures
    assert (verdict.outcome, figures.model, figures.rows) == ("rejected", "ranker", 1000)
    assert figures.mean[1] == pytest.approx(100 * figures.mean[0])
    assert f"{figures.mean[0]:.4g} to {figures.mean[1]:.4g}" in verdict.reason and "--accept-shift" in verdict.reason
    assert (deployment.live(), deployment.pins()) == ({"spend": 1}, ["spend@1"])

    cents = deployment.model(deployment.spend(100), deployment.spend(2, "new"))
    deployment.release(cents, accept_shift="retrained on cents")
    accepted = {
        name: versions[max(versions)].release.accepted for name, versions in deployment.catalogue().versions.items()
    }
    assert accepted == {"spend": "retrained on cents", "ranker": "retrained on cents", "new": None}


def test_a_shift_can_be_accepted_for_named_features_only(deployment):
    def ranker(factor):
        return deployment.model(deployment.spend(factor), deployment.spend(factor + 1, "other"))

    deployment.send(1000)
    deployment.release(ranker(1))
    verdicts = deployment.publish(ranker(100), accept_shift="cents", shift_of=["spend"])
    assert outcomes(verdicts) == {"spend": "released", "other": "rejected", "ranker": "released"}
    assert deployment.pins() == ["spend@2", "other@1"]
    with pytest.raises(f3.F3Error, match="only limits --accept-shift"):
        deployment.publish(ranker(100), shift_of=["other"])


def test_dropping_a_column_from_a_live_model_is_a_shift(deployment):
    deployment.release(*(deployment.spend(name=name) for name in "abc"), deployment.model())
    narrow = deployment.model("a")
    assert "b, as ranker reads it: its column would be dropped" in deployment.publish(narrow)["ranker"].reason
    assert "c, as ranker reads it" in deployment.publish(narrow, accept_shift="unused", shift_of=["b"])["ranker"].reason
    deployment.release(narrow, accept_shift="unused", shift_of=["b", "c"])
    assert deployment.feature_set().models["ranker"].release.accepted == "unused"
    deployment.release(deployment.model("c", "a"))


def test_a_small_change_passes_on_one_shadow_run_for_the_feature_and_its_model(deployment, monkeypatch):
    runs, run_shadows = [], checks.run_shadows
    monkeypatch.setattr(checks, "run_shadows", lambda jobs, settings: runs.append(jobs) or run_shadows(jobs, settings))
    clicks = {"where": deployment.ads.type == "click"}
    events = deployment.send(2000)
    deployment.release(deployment.model(deployment.spend(), **clicks))
    verdicts = deployment.release(deployment.model(deployment.spend(1.001), **clicks))
    assert verdicts["spend"].figures[0].rows == sum(event["type"] == "click" for event in events)
    assert deployment.pins() == ["spend@2"] and len(runs) == 1


def test_a_shift_that_its_author_accepted_must_be_accepted_again_by_a_model_that_upgrades(deployment):
    deployment.send(1000)
    deployment.release(deployment.spend(), deployment.model("spend"))
    deployment.release(deployment.spend(100), accept_shift="cents")
    assert "shadow run" in deployment.publish(deployment.model("spend"), upgrade=["spend"])["ranker"].reason
    assert deployment.pins() == ["spend@1"]


def test_only_a_computation_that_a_live_model_reads_needs_a_shadow_run(deployment):
    deployment.release(deployment.spend())
    deployment.release(deployment.spend(100))
    deployment.release(deployment.model())
    deployment.release(deployment.spend(100, description="in cents"))
    assert "too little data: 0 recent rows" in deployment.publish(deployment.spend(100.001))["spend"].reason


def test_each_kind_of_change_has_its_own_complaint(deployment):
    source, hour = deployment.ads, deployment.hour
    elsewhere = f3.Source("elsewhere", time="ts", fields={"size": int})
    bought, mean = source.type == "purchase", hour.mean(source.price)
    changes = {
        "neither null nor 0": (hour.sum(source.price, where=bought), hour.sum(source.price * 100, where=bought)),
        "the change reaches 7d": (source.by("user").window("1d").count(), source.by("user").window("7d").count()),
        "null rate goes from 0.0%": (mean, f3.when(source.type != "click", mean, None)),
        "times their spread": (f3.hash(source.user, buckets=1000), f3.hash(source.ad, buckets=1000)),
        "its cost would go": (mean, mean + 0 * hour.distinct(source.ad) * hour.distinct(source.type)),
        "columns would go from 2 to 3": (hour.top_k(source.price, 2), hour.top_k(source.price, 3)),
        "cannot be given the new version": (mean, elsewhere.size + 1),
    }
    deployment.send(1000)
    before, after = ([f3.Feature(f"f{at}", pair[side]) for at, pair in enumerate(changes.values())] for side in (0, 1))
    deployment.release(*before, deployment.model())
    verdicts = deployment.publish(*after)
    for at, complaint in enumerate(changes):
        [only] = verdicts[f"f{at}"].figures[0].complaints
        assert complaint in only and verdicts[f"f{at}"].outcome == "rejected"


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda values: values, True),
        (lambda values: values * 1.005, True),
        (lambda values: values * 1.5, False),
        (lambda values: values[::-1], False),
    ],
)
@pytest.mark.parametrize("shape", ["counts", "sparse", "outlier"])
def test_the_measure_sees_a_shift_in_any_shape_of_values(shape, change, passes):
    random = np.random.default_rng(1)
    values = random.poisson(2, (5000, 1)).astype(np.float32)
    if shape == "sparse":
        values *= random.random(values.shape) < 0.02
    if shape == "outlier":
        values[0] = 1e9
    assert (not measure(values, change(values))["complaints"]) == passes


def test_an_unmoved_outlier_does_not_hide_a_shift_in_the_rest():
    before = np.random.default_rng(1).lognormal(size=(5000, 1)).astype(np.float32)
    after = before * 100
    before[0] = after[0] = 1e15
    figures = measure(before, after)
    assert figures["movement"] < 0.001 and figures["distance"] > 0.9 and figures["complaints"]


def test_what_would_cross_the_budget_fails_and_what_is_already_paid_for_passes(deployment):
    source = deployment.ads
    features = [
        deployment.spend(),
        f3.Feature("ads", deployment.hour.distinct(source.ad)),
        deployment.spend(name="twin"),
    ]
    for setting, room in (("budget_cpu_us", "cpu_us_per_event"), ("budget_state_bytes", "state_bytes_per_event")):
        limit = getattr(CostTotal([features[0].compile()]).total, room)
        verdicts = deployment.publish(*features, settings=deployment.settings.model_copy(update={setting: limit}))
        assert f"F3_{setting.upper()}" in verdicts["ads"].reason
        assert deployment.live() == {"spend": 1, "twin": 1}


def test_at_the_budget_features_can_change_but_not_grow(deployment):
    def distinct(name, width, *fields):
        window = deployment.ads.by("user").window(width)
        return f3.Feature(name, reduce(add, (window.distinct(deployment.ads[field]) for field in fields)))

    features = [distinct("ads", "1h", "ad"), distinct("types", "1h", "type")]
    limit = CostTotal(feature.compile() for feature in features).total.state_bytes_per_event
    tight = deployment.settings.model_copy(update={"budget_state_bytes": limit})
    deployment.publish(*features, settings=tight)
    deployment.publish(distinct("ads", "2h", "ad"), distinct("types", "2h", "type"), settings=tight)
    verdicts = deployment.publish(distinct("ads", "2h", "ad", "price"), settings=tight)
    assert "F3_BUDGET_STATE_BYTES" in verdicts["ads"].reason
    assert deployment.live() == {"ads": 2, "types": 2}


def test_a_slow_trial_is_announced_once(deployment, monkeypatch):
    monkeypatch.setattr(publishing, "SLOW_TRIAL_SECONDS", 0)
    notices = []
    deployment.publish(deployment.spend(), deployment.model(), on_slow_trial=lambda: notices.append("slow"))
    assert notices == ["slow"]


def test_a_feature_that_is_absurd_alone_is_refused(deployment):
    windows = (deployment.ads.by("user").window(f"{minutes}m") for minutes in range(1, 60))
    absurd = reduce(lambda one, other: one + other, (window.distinct(deployment.ads.ad) for window in windows))
    assert "simplify it" in deployment.publish(f3.Feature("absurd", absurd))["absurd"].reason


def test_the_default_budget_has_room_for_twice_the_largest_standard_workload(settings, tmp_path):
    (tmp_path / "ads.py").write_text(ads.definitions(20_000))
    cost = CostTotal(load([tmp_path / "ads.py"]).features.values()).total
    assert 2 * cost.cpu_us_per_event < settings.budget_cpu_us
    assert 2 * cost.state_bytes_per_event < settings.budget_state_bytes


def test_a_feature_cannot_make_a_model_with_no_list_too_wide_to_serve(deployment, monkeypatch):
    monkeypatch.setattr(budget, "MAX_MODEL_WIDTH", 2)
    deployment.release(deployment.model())
    verdicts = deployment.publish(*(deployment.spend(name=name) for name in "abc"))
    assert outcomes(verdicts) == {"a": "released", "b": "released", "c": "rejected"}

import json

from f3.processor.kafka import clients
from f3.processor.reports import SourceCoverage
from tests.processor.releases.deployment import report

BEFORE = """
spend, count = f3.Feature('spend', hour.sum(ads.price)), f3.Feature('count', hour.count())
f3.Model('ranker', [spend, count], on=ads)
"""
AFTER = """
spend = f3.Feature('spend', hour.sum(ads.price) * 100)
week = f3.Feature('week', ads.by('ad').window('7d').count())
f3.Model('ranker', [spend, week], on=ads)
f3.Feature('typo', ads.prise)
f3.Model('waits', ['absent'], on=ads)
"""


def test_a_dry_run_creates_no_topic(deployment, cli):
    assert "released  ranker@1 (content " in cli.run("publish", deployment.file(BEFORE), "--dry-run").stdout
    topics = clients.admin(deployment.settings).list_topics().topics
    assert not [name for name in topics if name.startswith(deployment.settings.namespace)]


def test_a_dry_run_changes_nothing_and_gives_the_verdicts_of_a_publish(deployment, cli):
    deployment.send(1000)
    cli.run("publish", deployment.file(BEFORE))
    day = SourceCoverage(first_us=0, latest_us=86_400 * 10**6)
    report(deployment, "worker", 1000, sources={deployment.topic: day})
    topics = deployment.topics.artifacts, deployment.topics.releases
    written, file = [deployment.keys(topic) for topic in topics], deployment.file(AFTER)
    assert "its mean goes from" in cli.run("publish", file, "--dry-run", code=1).stdout

    accepting = ["publish", file, "--accept-shift", "cents"]
    text = cli.run(*accepting, "--dry-run", code=1).stdout
    assert "columns   ranker: added week; changed spend; dropped count\n" in text
    assert "warm-up   week: history covers 14% of its 7d window\n" in text
    assert text.endswith("dry run, so nothing has changed: 1 rejected, 3 released, 1 waiting\n")
    dry = json.loads(cli.run(*accepting, "--dry-run", "--json", code=1).stdout)
    assert all(dry["cost_after"][measure] > before > 0 for measure, before in dry["cost_before"].items())
    assert [deployment.keys(topic) for topic in topics] == written

    real = json.loads(cli.run(*accepting, "--json", code=1).stdout)
    assert {one["name"]: one for one in real["verdicts"]} == {one["name"]: one for one in dry["verdicts"]}
    latest = {one["name"]: one["content_id"] for one in json.loads(cli.run("history", "--json").stdout)}
    assert dry["content_ids"] == {name: latest[name] for name in ("spend", "week", "ranker")}

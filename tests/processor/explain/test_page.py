"""`f3 explain --html`, in a real browser."""

import shutil

import pytest

from tests.processor.explain.browser import Browser
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

PRELUDE = 'import f3\nads = f3.Source("ads", time="ts", fields={"user": str, "type": str, "price": float})\n'
MARKUP = "</script><img src=x onerror=document.title='ran'><!-- $style & ${1}"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("the page is tested in Chromium, which is not on PATH")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def page(browser, offline_cli, tmp_path):
    def open_page(source, fragment="", code=0):
        (tmp_path / "mine.py").write_text(source)
        offline_cli.run("explain", "mine.py", "--html", "plan.html", code=code)
        browser.open(tmp_path / "plan.html", fragment)
        return browser

    yield open_page
    assert not [event for event in browser.events if event["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")]
    requests = [event["params"] for event in browser.events if event["method"] == "Network.requestWillBeSent"]
    assert [request["type"] for request in requests] == ["Document"]


def test_a_features_graph_shows_what_it_shares_and_leads_to_the_others(page):
    shown = page((ROOT / "examples" / "quickstart.py").read_text(), "#user_ctr_7d")
    assert shown.texts("h2") == ["user_ctr_7d"]
    assert shown.texts(".tiles strong")[0] == "7 of 8" and "µs" in shown.texts(".tiles strong")[1]
    assert (len(shown.texts(".node")), len(shown.texts(".node.shared")), len(shown.texts("path"))) == (8, 7, 9)
    assert shown.texts("#sharers a") == ["user_clicks_7d", "user_impressions_7d"]
    shown.click(".node.shared", 'count(where=type == "impression")')
    assert shown.texts("#sharers a") == ["user_impressions_7d"]
    shown.click("#sharers a")
    wait_until(lambda: shown.texts("h2") == shown.texts("[aria-current]") == ["user_impressions_7d"])


def test_twenty_thousand_features_are_searched_and_never_all_drawn(page):
    shown = page(
        PRELUDE + "for n in range(20_000):\n"
        '    window = ads.by("user").window(f"{n % 100 + 1}h")\n'
        '    f3.Feature(f"f{n}", window.count(where=ads.price > n // 100), owner=f"team-{n % 7}-x")\n'
    )
    assert shown.texts("#matches") == ["20,000 features"]
    shown.click("#list button")
    assert len(shown.texts("#list a")) == 400
    shown.type("#search", "TEAM-3-x window(42h)")
    assert shown.texts("#list a") == [f"f{n}" for n in range(20_000) if n % 7 == 3 and n % 100 == 41]
    shown.type("#search", "f19999")
    shown.call("Input.dispatchKeyEvent", type="keyDown", key="Enter")
    wait_until(lambda: shown.texts("h2") == ["f19999"])
    shown.click(".node", "field · also in 19,999 others")
    shown.click("#sharers button")
    assert shown.texts("#matches") == ["19,999 features that share it"]
    assert shown.evaluate("document.querySelectorAll('*').length") < 1000


def test_users_text_stays_text(page):
    shown = page(
        f"{PRELUDE}text = {MARKUP!r}\n"
        'f3.Feature("f", ads.type == text, owner=text, description=text)\n'
        "f3.Feature(text, ads.price)\n",
        code=1,
    )
    assert (
        MARKUP in shown.texts("main > p") and MARKUP in shown.texts(".node")[1] and MARKUP in shown.texts("details")[0]
    )
    assert shown.evaluate("[document.images.length, document.title]") == [0, "f · f3 plan"]


def test_a_plan_with_no_sound_feature_shows_its_problems(page):
    shown = page(PRELUDE + 'f3.Feature("typo", ads.prise)', code=1)
    assert "no features" in shown.texts("main")[0] and "did you mean" in shown.texts("details")[0]

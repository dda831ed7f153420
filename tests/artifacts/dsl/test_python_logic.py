"""Python's own operators cannot be overloaded, yet only the features that they spoil may fail.

In each case, features named bad* must fail at the line marked `# here`, and those named good* must compile.
"""

import re
from textwrap import dedent

import pytest

from f3.artifacts.dsl.loading import load
from tests.support.pythons import PYTHONS, run_python

PRELUDE = """\
import math
import f3
from f3 import Feature as F
ads = f3.Source("ads", time="ts", fields={"user": str, "type": str, "price": float, "tags": [str]})
w = ads.by("user").window("1h")
click, dear = ads.type == "click", ads.price > 5
F("good_before", w.count(where=click & dear))
"""
POSTLUDE = 'F("good_after", w.count(where=click | dear))\n'

CASES = {
    "and": 'F("bad", w.count(where=click and dear))  # here',
    "or": 'F("bad", w.count(where=click or dear))  # here',
    "not": 'F("bad", w.count(where=not click))  # here',
    "ternary": 'F("bad", ads.price if click else 0)  # here',
    "ternary_of_variables": 'F("bad", dear if click else click)  # here',
    "chained_comparison": 'F("bad", 0 < ads.price < 5)  # here',
    "in": 'F("bad", w.count(where=ads.type in ["a", "b"]))  # here',
    "in_a_field": 'F("bad", w.count(where="a" in ads.tags))  # here',
    "builtin_max": 'F("bad", max(ads.price, 1, 2))  # here',
    "builtin_all": 'F("bad", f3.when(all([click, dear]), 1, 0))  # here',
    "math": 'F("bad", ads.price * math.log(w.count()))  # here',
    "len": 'F("bad", ads.price / len(ads.tags))  # here',
    "bare_comparisons": 'F("bad", w.count(where=ads.price > 1 and ads.price < 9 and ads.type == "x"))  # here',
    "several_at_once": """
        features = [F("bad", w.count(where=(click and dear) or (dear and click)))]  # here
        features.append(F("good", w.count()))
        f3.Model("good_model", features[1:], on=ads)
    """,
    "among_others_in_a_list": """
        features = [
            F("good_1", w.count()),
            F("bad", w.count(where=click and dear)),  # here
            F("good_2", w.count(where=dear)),
        ]
        f3.Model("good_model", features, on=ads)
    """,
    "in_a_chain_of_lines": """
        F("bad", ads
            .where(click and dear)  # here
            .by("user").window("1h").count())
    """,
    "after_other_alphabets": 'F("good", w.count(where=ads.type == "éé日本")); F("bad", click and dear)  # here',
    "assigned": """
        both = click and dear  # here
        F("bad_1", w.count(where=both))
        F("good", w.count(where=dear))
        F("bad_2", w.sum(ads.price, where=both))
    """,
    "aliased": """
        both = click and dear  # here
        F("bad_1", w.count(where=both))
        other = both
        kept = {"it": [other]}
        F("bad_2", w.count(where=other))
        F("bad_3", w.count(where=kept["it"][0]))
    """,
    "augmented": """
        both = click and dear  # here
        F("bad_1", both)
        both &= click
        F("bad_2", both)
    """,
    "assigned_anew": """
        both = click and dear  # here
        F("bad", w.count(where=both))
        both = click & dear
        F("good", w.count(where=both))
    """,
    "perhaps_assigned_anew": """
        both = click and dear  # here
        F("bad_1", w.count(where=both))
        if not math.pi:
            both = click & dear
        F("bad_2", w.count(where=both))
    """,
    "built_into_a_dict": """
        both = click and dear  # here
        values = {"bad": w.count(where=both), "good": w.count()}
        for name, value in values.items():
            F(name, value)
    """,
    "on_an_object": """
        class Rules:
            pass
        Rules.both = click and dear  # here
        F("bad", w.count(where=Rules.both))
    """,
    "read_by_a_function": """
        def early():
            return w.count(where=both)
        both = click and dear  # here
        def late():
            return both
        def unrelated(both):
            return w.count(where=both)
        F("bad_1", w.count(where=both))
        F("bad_2", early())
        F("bad_3", w.count(where=late()))
        F("good", unrelated(dear))
    """,
    "returned_by_a_helper": """
        def both(a, b):
            return a and b  # here
        F("bad_1", w.count(where=both(click, dear)))
        F("good", w.count(where=f3.when(dear, both(True, True), False)))
        kept = both(click, dear)
        F("bad_2", w.count(where=kept))
    """,
    "used_and_returned_by_a_helper": """
        def parts():
            both = click and dear  # here
            F("bad_1", w.count(where=both))
            return both
        kept = parts()
        F("bad_2", w.count(where=kept))
    """,
    "inside_a_helper": """
        def make():
            both = click and dear  # here
            return {"bad": w.count(where=both), "good": w.count()}
        values = make()
        for name in values:
            F(name, values[name])
    """,
    "passed_to_a_helper": """
        def make(name, condition):
            F(name + "_1", w.count(where=condition))
            F(name + "_2", w.sum(ads.price, where=condition))
        made = [make("bad", click and dear), make("good", click & dear)]  # here
    """,
    "a_helper_that_branches": """
        def size(x):
            if x > 0:  # here
                return x
            return -x
        F("bad", size(ads.price))
        F("good", ads.price * size(-2))
    """,
    "a_lambda": """
        both = lambda a, b: a and b  # here
        F("bad", w.count(where=both(click, dear)))
    """,
    "an_if_statement": """
        if click:  # here
            F("bad", w.count())
    """,
    "an_if_that_assigns": """
        if dear:  # here
            value = 1
        else:
            value = 2
        F("bad", ads.price * value)
    """,
    "a_loop": """
        for n in range(3):
            F(f"good_{n}", w.count(where=click & (ads.price > n)))
            F(f"bad_{n}", w.count(where=click and ads.price > n))  # here
    """,
    "a_loop_that_gathers": """
        conditions = []
        for n in range(3):
            conditions.append(ads.price > n and click)  # here
        for n, condition in enumerate(conditions):
            F(f"bad_{n}", w.count(where=condition))
    """,
    "round_a_loop": """
        previous = click
        for name in ("good", "bad_1", "bad_2"):
            F(name, w.count(where=previous))
            both = click and dear  # here
            previous = both
    """,
    "a_comprehension": """
        features = [F(f"bad_{n}", w.count(where=click and ads.price > n)) for n in range(3)]  # here
        others = [F(f"good_{n}", w.count(where=ads.price > n)) for n in range(3)]
    """,
    "a_comprehension_of_conditions": """
        conditions = {f"bad_{n}": click and ads.price > n for n in range(3)}  # here
        features = [F(name, w.count(where=condition)) for name, condition in conditions.items()]
    """,
    "a_comprehension_that_filters": 'features = [F(f"bad_{n}", v) for n, v in enumerate([dear, click]) if v]  # here',
    "a_generator": """
        def conditions():
            for n in range(2):
                yield n, click and ads.price > n  # here
        for n, condition in conditions():
            F(f"bad_{n}", w.count(where=condition))
    """,
    "a_default_argument": """
        def count(where=click and dear):  # here
            return w.count(where=where)
        F("bad", count())
    """,
    "a_models_condition": 'f3.Model("bad", on=ads, where=click and dear)  # here',
}
LOAD = """
import json, pathlib, sys
from f3.artifacts.dsl.loading import load
found = {}
for file in pathlib.Path(sys.argv[1]).glob("*.py"):
    compiled = load([file])
    found[file.stem] = [*compiled.features, *compiled.models], [(p.name, p.place, p.message) for p in compiled.problems]
print(json.dumps(found))
"""


def source_of(case):
    return PRELUDE + dedent(CASES[case]).strip() + "\n" + POSTLUDE


@pytest.fixture(scope="module", params=PYTHONS)
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    for case in CASES:
        (folder / f"case_{case}.py").write_text(source_of(case), "utf-8")
    return run_python(request.param, LOAD, folder)


@pytest.mark.parametrize("case", CASES)
def test_only_the_spoilt_features_fail_at_the_line_of_the_misuse(outcomes, case):
    sound, problems = outcomes[f"case_{case}"]
    line = next(number for number, text in enumerate(source_of(case).splitlines(), 1) if text.endswith("# here"))
    assert problems
    for name, place, message in problems:
        assert name and name.startswith("bad"), (name, place, message)
        assert place.endswith(f"case_{case}.py:{line}")
        assert re.search(r"use & for and, \| for or, ~ for not|x\.log1p\(\)|length\(\)", message)
    assert all(name.startswith("good") for name in sound)
    assert {"good_before", "good_after"} <= set(sound)


@pytest.mark.parametrize(
    "code",
    ['if not click:\n    F("never_built", w.count())', "while ads.price > 0:\n    pass", "assert w.count() >= 0"],
)
def test_a_misuse_that_reaches_no_feature_fails_its_file(tmp_path, code):
    (tmp_path / "mine.py").write_text(PRELUDE + code)
    compiled = load([tmp_path])
    [problem] = compiled.problems
    assert (problem.name, problem.place, compiled.features) == (None, f"{tmp_path / 'mine.py'}:8", {})
    assert "use & for and" in problem.message


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from {0} import both", "both"),
        ("from {0} import both as it", "it"),
        ("from {0} import *", "both"),
        ("import {0}", "{0}.both"),
        ("import {0} as c", "c.both"),
    ],
)
def test_a_misuse_in_an_imported_module_spoils_its_users_in_every_file(tmp_path, monkeypatch, statement, name):
    module = re.sub(r"\W", "_", tmp_path.name)  # One from the current folder stays imported.
    (tmp_path / f"{module}.py").write_text(PRELUDE + 'both = click and dear\nF("bad_0", w.count(where=both))')
    (tmp_path / "teams").mkdir()
    for n in (1, 2):
        lines = ["from {0} import F, w, dear", statement, f"kept = {name}"]
        lines += [f'F("bad_{n}", w.count(where=kept))', f'F("good_{n}", w.count(where=dear))']
        (tmp_path / "teams" / f"team{n}.py").write_text("\n".join(lines).format(module))
    monkeypatch.chdir(tmp_path)
    compiled = load([tmp_path / "teams"])
    assert list(compiled.features) == ["good_before", "good_1", "good_2"]
    place = f"{tmp_path / module}.py:8"
    assert {problem.name: problem.place for problem in compiled.problems} == {f"bad_{n}": place for n in range(3)}


def test_hundreds_of_misuses_are_each_blamed(tmp_path):
    loop = """
for n in range(500):
    both = click and ads.price > n
    F(f"bad_{n}", w.count(where=both))
    F(f"good_{n}", w.count(where=ads.price > n))
"""
    (tmp_path / "mine.py").write_text(PRELUDE + loop)
    compiled = load([tmp_path])
    assert (len(compiled.features), len(compiled.problems)) == (501, 500)

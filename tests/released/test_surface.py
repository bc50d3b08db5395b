"""A program written against a release's names, arguments and flags still runs.

Each `surface.json` is what `surface` found in that release, less the methods and attributes that
its manual does not show. The manuals refer to `--help` for the flags, so all of those count.
"""

import doctest
import importlib
import json

import pytest

from tests.released.inputs import RELEASES
from tests.released.surface import MODULES, surface

TODAY = surface((*MODULES, ".sklearn", ".compare"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return json.loads((request.param / "surface.json").read_text())


def breaks(old, new):
    """The ways in which a call that suited the `old` parameters could fail on the `new`."""
    positional = [[p[0] for p in own if p[1].startswith("POSITIONAL")] for own in (old, new)]
    found = [] if positional[1][: len(positional[0])] == positional[0] else ["order"]
    found += [f"lost {p[0]}" for p in old if p[:2] not in [q[:2] for q in new]]
    required = [p for p in new if p[2] and not p[1].startswith("VAR")]
    return found + [f"requires {p[0]}" for p in required if p not in old]


def test_no_name_or_flag_is_gone(released):
    assert sorted(released.keys() - TODAY.keys()) == []


def test_no_call_breaks(released):
    found = {name: breaks(old, TODAY[name]) for name, old in released.items() if old is not None}
    assert {name: ways for name, ways in found.items() if ways} == {}


def test_that_check_notices_a_break():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", True], ["b", "POSITIONAL_OR_KEYWORD", False]
    assert breaks([a, b], [b, a]) == ["order"]
    assert breaks([a, b], [a]) == ["order", "lost b"]
    assert breaks([a], [a, ["c", "KEYWORD_ONLY", True]]) == ["requires c"]


@pytest.mark.parametrize("suffix", MODULES[:2] + MODULES[3:4])
def test_the_docstrings_examples_run(suffix):
    package, runner = importlib.import_module(f"hdfa_plugins{suffix}"), doctest.DocTestRunner()
    for name in package.__all__:
        for test in doctest.DocTestFinder().find(getattr(package, name)):
            runner.run(test)
    assert runner.tries and not runner.failures

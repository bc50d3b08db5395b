"""A setting that cannot act where it is given is refused, and one that is accepted acts."""

from dataclasses import fields

import numpy as np
import pytest

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.settings import CHOICES
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks
from hdfa_plugins.sklearn import HDFAClassifier
from tests.cli.test_commands import hdfa
from tests.learn2learn.support import three

_random = np.random.default_rng(0)
Y = np.arange(900) % 90
X = _random.normal(size=(90, 12))[Y] + _random.normal(size=(900, 12))
# One seeds only what draws at random, and the other changes only a GPU's speed.
ALWAYS_ACCEPTED = {"seed", "cuda_graph"}


def other_value(field):
    if field.name in CHOICES:
        return next(value for value in CHOICES[field.name] if value != field.default)
    if isinstance(field.default, bool):
        return not field.default
    return field.default * 7 if isinstance(field.default, float) else field.default // 20 + 2


def outcome(model):
    model.fit(X[Y < 80], Y[Y < 80]).add_classes(X[Y >= 80], Y[Y >= 80])
    rejected = [model.is_unknown(X + 1, rate) for rate in (0.05, 0.2)]
    return np.c_[model.predict_proba(X + 1), *rejected]


@pytest.fixture(scope="module")
def by_default():
    return outcome(HDFA())


@pytest.mark.parametrize(
    "field", [f for f in fields(Settings) if f.name not in ALWAYS_ACCEPTED], ids=lambda f: f.name
)
def test_each_setting_changes_the_classifier_or_is_refused(field, by_default):
    try:
        model = HDFA(Settings(**{field.name: other_value(field)}))
    except ValueError as error:
        assert f"no use for the setting {field.name}" in str(error)
    else:
        assert not np.array_equal(outcome(model), by_default)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HDFA(exemplars=20), "exemplars.*only in HDFAPlugin"),
        (lambda: HDFAPlugin(Settings(whiten=True)), "whiten.*only in the episodic"),
        (lambda: HDFAPlugin(keep_first=False, refit=False), "keep_first.*refit=True"),
        (lambda: FewShotLearner(settings=Settings.episodic(rank=3)), "rank.*only in HDFA"),
        (lambda: HDFAClassifier(meta_lr=0.5).fit(X, Y), "meta_lr.*meta_steps"),
    ],
)
def test_the_refusal_says_where_the_setting_acts(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_learner_refuses_a_rate_when_it_turns_out_not_to_meta_train():
    learner = FewShotLearner(settings=Settings.episodic(meta_lr=0.5))
    with pytest.raises(ValueError, match=r"meta_lr.*meta_steps"):
        learner.fit(*three(FewShotTasks, 2)[:2])


def test_a_comparison_refuses_what_none_of_its_methods_reads(tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", features=X[Y < 6], labels=Y[Y < 6])
    words = "cil", data, "--steps", 1, "--epochs", 1, "--set", "inner_steps=2", "--methods"
    assert hdfa(*words, "no-aug,hdfa") == 0
    assert hdfa(*words, "no-aug") != 0

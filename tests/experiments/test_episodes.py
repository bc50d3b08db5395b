import json

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

from hdfa_plugins import Settings
from hdfa_plugins.core import meta_training as meta
from hdfa_plugins.data import ClassSplit, FeatureSet
from hdfa_plugins.episodic.learner import Batch
from hdfa_plugins.experiments.dividing import zero_shot_set
from hdfa_plugins.experiments.episodic import comparison as episodes
from hdfa_plugins.experiments.episodic import zero_shot
from hdfa_plugins.experiments.episodic.baselines import BASELINES
from hdfa_plugins.experiments.variants import VARIANTS
from tests.learn2learn.support import ATTRIBUTES, TEST, TRAIN, VAL, Blobs

SPLIT = ClassSplit(list(TRAIN), list(VAL), list(TEST))
SMALL = {
    "ways": 3,
    "queries": 4,
    "episodes": 20,
    "changes": {"meta_steps": 2, "flow_width": 8, "pairs": 10},
}


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr("hdfa_plugins.learn2learn._few_shot.VALIDATION_EPISODES", 20)
    blobs = Blobs()
    return FeatureSet(blobs.x, blobs.rows, tuple(f"class {row}" for row in range(40)))


def test_open_set_methods_are_paired_and_their_scores_match_their_extras(data):
    results = {r.method: r for r in episodes.run_episodes(data, SPLIT, open_set=True, **SMALL)}
    assert tuple(results) == episodes.METHODS
    for result in results.values():
        scores, extras, reference = result.scores, result.extras, results["whitened"].scores
        for key, gain in (("accuracy", "difference"), ("auroc", "auroc_difference")):
            assert scores[gain] == pytest.approx(scores[key] - reference[key], abs=1e-3)
        rows = (extras[key].reshape(20, -1) for key in ("is_unknown", "unknown_scores"))
        assert 5 * sum(map(roc_auc_score, *rows)) == pytest.approx(scores["auroc"], abs=1e-3)
    assert results["hdfa"].scores["accuracy"] > results["simpleshot"].scores["accuracy"] + 10
    hdfa, hfa = results["hdfa"].extras, results["hfa"].extras
    assert hdfa["inner_losses"][-1] < hdfa["inner_losses"][0]
    assert (len(hdfa["synthetic_radii"]), len(hfa["synthetic_radii"])) == (60, 0)


def test_the_papers_method_is_apart_from_the_default_whatever_the_recipe():
    for brief, episodes_seen in ((True, 4000), (False, 60_000)):
        paper, ours = (VARIANTS[m].settings("openset", 0, brief=brief) for m in ("paper", "hdfa"))
        assert (paper.meta_steps * paper.meta_batch, paper.curvature) == (episodes_seen, -0.1)
        assert ours == Settings.episodic()
    assert len({own.settings("incremental", 0) for own in VARIANTS.values()}) == len(VARIANTS)


def test_a_methods_result_depends_on_the_seed_and_not_on_its_company(data):
    def accuracy(methods, seed):
        results = episodes.run_episodes(data, SPLIT, methods=methods, seed=seed, **SMALL)
        return results[-1].scores["accuracy"]

    assert accuracy(["hdfa"], 1) == accuracy(["protonet", "hdfa"], 1) != accuracy(["hdfa"], 2)


def test_one_episode_has_no_interval_and_stays_valid_json(data):
    (result,) = episodes.run_episodes(data, SPLIT, methods=["protonet"], **SMALL | {"episodes": 1})
    assert json.loads(json.dumps(result.scores, allow_nan=False))["ci95"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["hdfa", "maml"]}, "Unknown method maml"),
        ({"queries": 12}, "train classes.*12 samples of class 'class 0'.*needs 13"),
        ({"ways": 6, "open_set": True}, "val classes.*needs 12 classes.*has 10"),
        ({"queries": 0}, "queries must be"),
        ({"shots": -9}, "shots must be"),
        ({"ways": 1}, "ways must be"),
        ({"split": SPLIT._replace(test=[19, 30, 31])}, "train and test.*'class 19'"),
    ],
)
def test_bad_runs_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        episodes.run_episodes(data, **{"split": SPLIT} | SMALL | options)


def test_zero_shot_methods_are_paired_and_never_read_test_samples_to_fit(data):
    zero_shot_data = zero_shot_set(data, ATTRIBUTES, SPLIT, 0)
    results = {
        r.method: r for r in zero_shot.run_zero_shot(zero_shot_data, changes=SMALL["changes"])
    }
    hdfa, whitened, ridge = (results[m].scores for m in ("hdfa", "whitened", "ridge"))
    assert min(hdfa["t1"], whitened["t1"]) > ridge["t1"] + 10
    assert hdfa["harmonic_difference"] == pytest.approx(
        hdfa["harmonic"] - whitened["harmonic"], abs=1e-3
    )
    assert len(results["hdfa"].extras["real_radii"]) == 40

    data.features[zero_shot_data.test_seen] = torch.randn(len(zero_shot_data.test_seen), 16)
    (again,) = zero_shot.run_zero_shot(zero_shot_data, methods=["hdfa"], changes=SMALL["changes"])
    assert (again.scores["t1"], again.scores["unseen"]) == (hdfa["t1"], hdfa["unseen"])
    assert again.scores["seen"] < hdfa["seen"] - 20


def test_killed_meta_training_goes_on_from_its_last_check(data, tmp_path, monkeypatch):
    update, losses = meta._update, []

    def watch(*arguments):
        if len(losses) == 6:
            losses.append(None)
            raise KeyboardInterrupt
        losses.append(update(*arguments))
        return losses[-1]

    def scores():
        changes = {"meta_steps": 4, "flow_width": 8, "loss": "sampled"}
        options = SMALL | {"methods": ["hdfa"], "changes": changes, "cache": tmp_path}
        return episodes.run_episodes(data, SPLIT, **options)[0].scores

    monkeypatch.setattr(episodes, "_LONG", 4)
    monkeypatch.setattr(meta, "_update", watch)
    unbroken = scores()
    with pytest.raises(KeyboardInterrupt):
        scores()
    assert scores() == unbroken
    assert losses[7:] == losses[2:4]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("inverse_penalty", [0.1, 1.0, 10.0, 100.0])
def test_the_logistic_baseline_agrees_with_scikit_learn(inverse_penalty):
    centres, labels = torch.randn(4, 1, 12), torch.arange(4).repeat_interleave(5)
    support, query = centres + torch.randn(4, 5, 12), centres[labels, 0] + torch.randn(20, 12)
    mask = torch.arange(5) < torch.tensor([5, 2, 3, 5])[:, None]
    method = BASELINES["logistic"](query, labels, [Batch(support, query, labels, mask=mask)])
    method.inverse_penalty = inverse_penalty

    def placed(x):  # scikit-learn would not penalise an intercept of its own.
        return nn.functional.pad(nn.functional.normalize(x - method.centre), (0, 1), value=1.0)

    theirs = LogisticRegression(C=inverse_penalty, fit_intercept=False, tol=1e-8, max_iter=1000)
    theirs.fit(placed(support[mask]), labels[mask.flatten()])
    ours = method(support, query, mask).logits.softmax(-1)
    assert ours.numpy() == pytest.approx(theirs.predict_proba(placed(query)), abs=0.02)

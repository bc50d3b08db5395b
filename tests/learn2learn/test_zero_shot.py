from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hdfa_plugins.learn2learn import FewShotLearner, ZeroShotLearner, ZeroShotTasks
from tests.learn2learn.support import ATTRIBUTES, DIM, TEST, Blobs, quick, taskset, three

UNSEEN = {label: ATTRIBUTES[label] for label in TEST}


@pytest.fixture(scope="module")
def tasks():
    return three(ZeroShotTasks, ATTRIBUTES)


@pytest.fixture(scope="module")
def learner(tasks):
    return ZeroShotLearner(settings=quick()).fit(*tasks[:2])


def test_scores_are_per_class_means_of_the_predictions(learner):
    data = Blobs(sizes=[6 + 3 * (row % 4) for row in range(40)], seed=1)
    parts = (ZeroShotTasks(taskset(data, part), ATTRIBUTES) for part in (TEST, range(5, 30)))
    result, truth = learner.evaluate(*parts), data.rows.numpy()

    def mean(classes, **options):
        predicted = learner.predict(data.x, UNSEEN, **options)
        return 100 * np.mean([(predicted[truth == c] == c).mean() for c in classes])

    unseen, seen = mean(TEST, generalised=True), mean(range(5, 30), generalised=True)
    expected = mean(TEST), unseen, seen, 2 * unseen * seen / (unseen + seen)
    assert (result.t1, result.unseen, result.seen, result.harmonic) == pytest.approx(expected)
    assert result.t1 > 70
    assert result.harmonic > 50


def test_without_seen_samples_there_is_only_t1(learner, tasks):
    result = learner.evaluate(tasks[2])
    assert result.t1 > 70
    assert result.harmonic is None


def test_a_fine_tuned_learner_is_saved_and_loaded(tasks, tmp_path):
    learner = ZeroShotLearner(nn.Linear(DIM, 4), quick(meta_steps=12))
    assert learner.fit(*tasks[:2], backbone_lr=0.05).history.best_step > 0
    learner.save(path := tmp_path / "learner.safetensors")
    loaded, x = ZeroShotLearner.load(path, nn.Linear(DIM, 4)), Blobs().x
    before, after = (m.predict(x, UNSEEN, generalised=True) for m in (learner, loaded))
    assert before.tolist() == after.tolist()
    assert loaded.seen_classes == list(range(30))
    with pytest.raises(ValueError, match="holds a zero-shot learner"):
        FewShotLearner.load(path)


def test_mistakes_are_named(learner, tasks):
    with pytest.raises(ValueError, match="training and validation classes overlap in 20"):
        ZeroShotLearner().fit(tasks[0], tasks[0])
    with pytest.raises(ValueError, match=r"seen and unseen classes overlap.*class 20"):
        learner.evaluate(tasks[1])
    with pytest.raises(ValueError, match="not fitted, such as class 30"):
        learner.evaluate(tasks[2], tasks[2])
    with pytest.raises(ValueError, match="have 2 attributes each, and the training classes 6"):
        learner.predict(torch.ones(1, DIM), {"new": [0.0, 1.0]})
    with pytest.raises(ValueError, match="as a dict"):
        learner.predict(torch.ones(1, DIM), ATTRIBUTES)


def test_a_file_of_format_version_1_still_loads(tasks):
    stored = Path(__file__).parents[1] / "stored" / "zero-shot-learner-v1.safetensors"
    assert ZeroShotLearner.load(stored).evaluate(tasks[2]).t1 > 70

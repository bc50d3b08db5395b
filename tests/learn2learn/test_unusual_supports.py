"""Supports that hold copies, or that come from another domain than the learner's."""

import pytest
import torch
from torch.utils.data import TensorDataset

from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, OpenSetTasks

DIM = 64


def domain(columns, classes, seed, offset=0.0):
    """Classes whose means differ in some `columns` alone."""
    generator, y = torch.Generator().manual_seed(seed), torch.arange(classes).repeat_interleave(20)
    x = torch.randn(len(y), DIM, generator=generator) + offset
    x[:, columns] += 1.2 * torch.randn(classes, 12, generator=generator)[y]
    return TensorDataset(x, y)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train, validation = (OpenSetTasks(domain(slice(12), 20, k), episodes=60) for k in (0, 1))
    FewShotLearner().fit(train, validation).save(path := tmp_path_factory.mktemp("saved") / "file")
    return path


@pytest.mark.parametrize(("copies", "noise"), [(2, 0.0), (5, 0.0), (5, 0.4)])
def test_copies_and_near_copies_count_as_one_sample(copies, noise, saved):
    learner, episodes = (
        FewShotLearner.load(saved),
        list(FewShotTasks(domain(slice(12), 20, 2), episodes=15)),
    )

    def rejected(copies, noise):
        found = []
        for e in episodes:
            support, labels = e.support.repeat(copies, 1), e.support_labels.repeat(copies)
            support = support + noise * torch.randn_like(support)
            found.append(learner.predict(support, labels, e.query).rejected)
        return float(torch.cat(found).float().mean())

    alone = rejected(1, 0.0)
    assert rejected(copies, noise) == pytest.approx(alone, abs=0.04 if noise else 0.003)
    learner._core.duplicates.radii = torch.zeros(0)
    assert rejected(copies, noise) > alone + 0.1


def test_different_samples_are_seldom_taken_for_copies(saved):
    core, x = FewShotLearner.load(saved)._core, domain(slice(12), 40, 2).tensors[0]
    for shots in (5, 20):
        assert core.shots(x.view(8, 5, 20, DIM)[:, :, :shots], None).mean() > 0.85 * shots


def test_the_base_classes_directions_are_trusted_only_in_their_domain(saved):
    learner = FewShotLearner.load(saved)
    own, other = (
        FewShotTasks(domain(part, 20, 2), episodes=100) for part in (slice(12), slice(12, 24))
    )
    checked = [learner.evaluate(tasks).accuracy for tasks in (own, other)]
    learner._core.shift.usual = torch.zeros(0)
    unchecked = [learner.evaluate(tasks).accuracy for tasks in (own, other)]
    assert checked[0] > unchecked[0] - 0.3 and checked[1] > unchecked[1] + 3


@pytest.mark.parametrize("offset", [0.0, 1.5])
def test_a_support_is_centred_only_if_it_lies_far_from_the_base_classes(offset, saved):
    core, x = FewShotLearner.load(saved)._core, domain(slice(12), 20, 2, offset).tensors[0]
    episodes = x.view(4, 5, 20, DIM)

    def off_centre():
        fitted = core.fit(episodes[:, :, :5], None)
        return float(core._place(fitted, episodes.flatten(1, 2)).mean(1).norm(dim=1).mean())

    checked, core.shift.usual = off_centre(), torch.zeros(0)
    assert checked < 0.5 * off_centre() if offset else checked == pytest.approx(off_centre(), 0.05)

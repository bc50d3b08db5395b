"""Memory follows the size of the input, and what cannot fit is refused."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from hdfa_plugins.episodic import transduction
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, HDFAHead, _few_shot
from hdfa_plugins.learn2learn._encoder import Encoder, pad_by_class


def tasks(dim, samples=4, **options):
    data = TensorDataset(torch.randn(6 * samples, dim), torch.arange(6 * samples) % 6)
    return FewShotTasks(data, **{"shots": 1, "ways": 3, "queries": 1, "episodes": 4} | options)


def test_one_large_class_does_not_pad_the_others_to_its_size():
    means, labels = 2 * torch.randn(100, 32), torch.tensor([0] * 900 + [*range(1, 100)])
    head = HDFAHead(means[labels] + torch.randn(999, 32), labels)
    assert head._support[0].shape[:2].numel() < 9 * len(labels)
    assert (head(means).argmax(1) == torch.arange(100)).all()


def test_a_support_of_few_classes_keeps_every_row():
    x, labels = torch.randn(3000, 4), torch.tensor([0] * 2996 + [1, 2, 3, 4])
    padded, mask = pad_by_class(x, labels.numpy(), (5,))
    assert_close(padded[mask], x)


def test_a_head_takes_any_width_and_a_learner_refuses_one_that_cannot_fit():
    x = torch.randn(4, 200_000)
    assert HDFAHead(x, [0, 1, 2, 3])(x).argmax(1).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="covariance of 200,000 dimensions"):
        FewShotLearner().fit(tasks(200_000), tasks(200_000))


def test_a_head_refuses_too_many_classes():
    with pytest.raises(ValueError, match="limit is 50,000"):
        HDFAHead(torch.randn(50_001, 2), torch.arange(50_001))


def test_fewer_validation_episodes_are_held_where_they_are_large(monkeypatch):
    monkeypatch.setattr(_few_shot, "_VALIDATION_NUMBERS", 10_000)
    held = (_few_shot.validation_batches(Encoder(), tasks(d, episodes=200)) for d in (4, 400))
    assert [sum(len(batch.query) for batch in own) for own in held] == [200, 40]


def test_smoothing_in_pieces_equals_its_formula(monkeypatch):
    monkeypatch.setattr(transduction, "_LEAST_ROWS", 7)
    monkeypatch.setattr(transduction, "at_once", lambda *_: 1)
    points = normalize(torch.randn(2, 30, 6), dim=-1)
    nearest = (points @ points.mT - 2 * torch.eye(30)).topk(5)
    links = torch.zeros(2, 30, 30).scatter(-1, nearest.indices, nearest.values.relu())
    expected = normalize(points + (links + links.mT) @ points / 2, dim=-1)
    assert_close(transduction._smoothed(points), expected)

"""The model of how the rejection threshold depends on a support's shots."""

import pytest
import torch

from hdfa_plugins.episodic.thresholds import ThresholdModel


def scores_of(shots, queries):
    """Scores that follow the class with the most shots, and no other."""
    return shots.amax(-1, True).rsqrt() + 0.05 * torch.randn(len(shots), queries)


@pytest.mark.parametrize("shots", [[1, 1, 1, 1, 5], [1] * 5, [1, 20, 20], [2] * 15], ids=str)
def test_the_rate_holds_where_scores_follow_the_largest_class(shots):
    torch.manual_seed(0)
    model, rows = ThresholdModel(), torch.arange(30).repeat_interleave(40)

    def score(support, mask, query):
        return scores_of(mask.sum(-1), query.shape[1])

    model.fit(score, torch.zeros(len(rows), 1), rows, 0.05)
    rejected = scores_of(torch.tensor([shots]), 20_000) > model.threshold(torch.tensor(shots))
    assert rejected.float().mean() == pytest.approx(0.05, abs=0.02)

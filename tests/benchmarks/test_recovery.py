import pytest
import torch

from benchmarks.gain.recovery_trial import DIM, Family, direct, run_recovery
from hdfa_plugins import WrappedNormal
from hdfa_plugins.geometry import expmap0, logmap0


def test_samples_follow_the_public_wrapped_normal():
    truth = Family(curved=True).draw(1)
    c = -float(truth.curvature)
    prototype, covariance = expmap0(truth.mean[0, 0], c), truth.covariance[0, 0]
    reference = WrappedNormal(prototype, torch.zeros(DIM), shared=covariance, c=c)
    expected, ours = logmap0(reference.sample((8000,)), c), truth.sample(8000)[0, 0]
    torch.testing.assert_close(ours.mean(0), expected.mean(0), atol=0.03, rtol=0)
    torch.testing.assert_close(ours.mT.cov(), expected.mT.cov(), atol=0.02, rtol=0)


@pytest.mark.parametrize("curved", [False, True])
def test_direct_estimates_converge_with_many_samples(curved):
    truth = Family(curved).draw(4)
    few, many = (direct(truth.sample(n), truth.curvature).errors(truth) for n in (5, 1000))
    assert (many[:2] < few[:2] / 50).all()


def test_the_likeliest_curvature_is_right_for_round_distributions():
    family = Family(curved=True)
    truth = family.draw(4)
    truth = truth._replace(covariance=(0.03 * torch.eye(DIM)).expand_as(truth.covariance))
    assert (family.likeliest(truth.sample(200)) - truth.curvature).abs().max() < 0.15


def test_training_takes_the_flows_past_direct_estimates():
    errors = run_recovery(curved=False, distributions=500, steps=60)
    for parameter in (0, 1):
        direct_error = errors["direct"][parameter]
        assert errors["ODEs, squared error"][parameter] < 0.9 * direct_error
        assert errors["tuned shrinkage"][parameter] < 0.9 * direct_error

import pytest
import torch
from torch import nn

from hdfa_plugins import Settings
from hdfa_plugins.core.estimators.paper import PaperEstimator
from hdfa_plugins.core.inner_loop import fit_readout
from hdfa_plugins.core.meta_training import meta_train
from hdfa_plugins.core.odes import FeatureODE
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS
from hdfa_plugins.core.statistics import Moments


@pytest.mark.parametrize("loss", ["geodesic", "paper", "sampled"])
def test_the_outer_gradient_reaches_all_six_flows_through_the_inner_steps(loss):
    settings = Settings(
        loss=loss, readout="distance", curvature=-0.5, scale=3.0, inner_steps=3, pairs=6
    )
    estimator, x = (
        PaperEstimator(8, settings, EPISODIC_CONSTANTS),
        0.3 * torch.randn(2, 4, 1, 8) + 0.2 * torch.randn(2, 4, 9, 8),
    )
    readout = fit_readout(
        estimator(Moments.from_samples(x[:, :, :3], torch.full((8,), 0.04))), estimator.settings
    )
    # Only real weights are read, so covariances and synthetic classes act by the inner steps alone.
    logits = readout.logits(x[:, :, 3:].flatten(1, 2))
    nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.arange(4).repeat_interleave(6).repeat(2)
    ).backward()
    odes = [module for module in estimator.modules() if isinstance(module, FeatureODE)]
    assert len(odes) == 6
    assert all(ode.write.weight.grad.abs().max() > 1e-7 for ode in odes)


def walk(validate, steps=48, loss=lambda w: -w.sum(), **changes):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    check = validate and (lambda: validate(layer.weight.item()))
    return layer, lambda: meta_train(
        layer, lambda: loss(layer.weight), check, Settings(meta_steps=steps, meta_lr=0.1, **changes)
    )


def test_it_stops_early_at_the_best_validation_score():
    layer, train = walk(lambda w: -abs(w - 0.8))
    history = train()
    assert (history.best_step, len(history.losses)) == (8, 24)
    assert layer.weight.item() == pytest.approx(0.8, abs=1e-4)


def test_the_rate_falls_tenfold_and_sgd_has_momentum():
    layer, train = walk(None, 4, meta_decay_every=2)
    train()
    assert layer.weight.item() == pytest.approx(0.22, abs=1e-4)
    layer, train = walk(None, 2, lambda w: -2 * w.sum(), meta_optimizer="sgd")
    train()
    assert layer.weight.item() == pytest.approx(0.2 + 0.38)


def test_training_that_only_hurts_is_undone():
    layer, train = walk(lambda w: -w)
    assert train().best_step == 0
    assert layer.weight.item() == 0


def test_divergence_keeps_the_last_good_state():
    layer, train = walk(lambda w: w, loss=lambda w: (0.55 - w).sqrt().sum())
    with pytest.raises(FloatingPointError, match="diverged at step"):
        train()
    assert 0 < layer.weight.item() < 0.55

"""Synthetic inputs, and the forward-and-backward steps that the speed benchmark times."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hdfa_plugins import HDFA
from hdfa_plugins.core.distributions import ClassNormals, wrap
from hdfa_plugins.core.estimators.paper import PaperEstimator
from hdfa_plugins.core.estimators.pretrained import pretrained_odes
from hdfa_plugins.core.inner_loop import descend_normalised, fit_readout
from hdfa_plugins.core.losses import augmentation_loss
from hdfa_plugins.core.meta_training import outer_loss
from hdfa_plugins.core.odes import Neighbours
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, Loss, Settings
from hdfa_plugins.core.statistics import Moments

DIM, WAYS, QUERIES = 512, 5, 15
Step = Callable[[], object]


def random_classes(count: int, dim: int, rank: int, kappa: Tensor) -> ClassNormals:
    """Classes of unit-norm features: 40% of the energy in the mean, and a decaying spectrum."""
    spectrum = normalize(1 / torch.arange(4.0, dim + 4), p=1, dim=0).to(kappa)
    mean = normalize(torch.randn(count, dim).to(kappa) * spectrum.sqrt(), dim=-1) * 0.4**0.5
    factor = torch.randn(count, rank, dim).to(kappa).mul_((0.3 * spectrum / max(rank, 1)).sqrt())
    return wrap(mean, 0.3 * spectrum.expand(count, dim), factor, kappa)


def both_ways(function: Callable[..., Tensor], *inputs: Tensor) -> Step:
    """Forward and backward, with a dense gradient coming in."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    incoming: list[Tensor] = []

    def step() -> object:
        result = function(*leaves)
        if not incoming:
            incoming.append(torch.rand_like(result))
        return torch.autograd.grad(result, leaves, incoming)

    return step


def loss_step(kind: Loss, count: int, device: str = "cpu", learned: bool = False) -> Step:
    """The loss of `count` classes and its gradient: for the weights, or for the classes too."""
    settings = Settings()
    kappa = torch.full((1, 1), (-settings.curvature) ** 0.5, device=device)
    classes = random_classes(count, DIM, settings.rank, kappa)

    def loss(weights: Tensor, *parts: Tensor) -> Tensor:
        bound = ClassNormals(*parts) if parts else classes
        options = {"hard_negatives": settings.rivals, "draws": 50}
        return augmentation_loss(kind, bound, kappa, 10.0, **options)(weights)

    return both_ways(loss, classes.prototype, *(classes if learned else ()))


def forward_steps(device: str, classes: int = 1000, queries: int = 1024) -> dict[str, Step]:
    """The work of the kernels that serve fits and answers."""
    x = torch.randn(classes, 20, 128, device=device)
    model = HDFA().fit(x.flatten(0, 1), torch.arange(classes).repeat_interleave(20)).module()
    ode, weights = pretrained_odes().classes.to(device), x[:, 0] / 20
    inputs = {name: x[:WAYS, 0, k, None] for k, name in enumerate(ode.inputs)}
    others = Neighbours(torch.randint(WAYS, (WAYS, 4), device=device), x[:WAYS, 0, :4].softmax(1))
    one = x.new_ones(1, 1)
    steps = {
        "The readout, forward": partial(model, x.flatten(0, 1)[:queries]),
        "An episode's class ODE, forward": partial(ode, inputs, others, True, True),
        "10 inner steps, forward": partial(
            descend_normalised, torch.sin, weights, one, 10, one / 50, one
        ),
    }
    return {name: torch.no_grad()(step) for name, step in steps.items()}


class Episodes:
    """A batch of 5-way episodes, and the paper's six ODEs to meta-train on them."""

    def __init__(self, shots: int, device: str = "cpu", dim: int = DIM, **changes: Any) -> None:
        settings = Settings.episodic(
            **{"estimator": "local", "pairs": 10, "inner_steps": 3, "step_size": 0.2} | changes
        )
        self.estimator = PaperEstimator(dim, settings, EPISODIC_CONSTANTS).to(device)
        self.parameters = [p for p in self.estimator.parameters() if p.requires_grad]
        self.spectrum = torch.linspace(1.5, 0.1, dim, device=device) / dim
        centres = 0.25 * torch.randn(settings.meta_batch, WAYS, 1, dim, device=device) / dim**0.5
        noise = torch.randn(settings.meta_batch, WAYS, shots + QUERIES, dim, device=device)
        features = centres + noise * self.spectrum.sqrt()
        self.support = features[..., :shots, :].contiguous()
        self.queries = features[..., shots:, :].flatten(-3, -2)
        self.labels = torch.arange(WAYS * QUERIES, device=device) // QUERIES

    def loss(self, support: Tensor, queries: Tensor) -> Tensor:
        """The outer loss of one episode, or the mean over a batch."""
        distributions = self.estimator(Moments.from_samples(support, self.spectrum))
        logits = fit_readout(distributions, self.estimator.settings).all_logits(queries)
        return outer_loss(logits, self.labels, distributions.penalty, self.estimator.settings)

    def step(self, episode: int | slice = slice(None)) -> tuple[Tensor, ...]:
        """The loss, then its gradients."""
        loss = self.loss(self.support[episode], self.queries[episode])
        return loss.detach(), *torch.autograd.grad(loss, self.parameters, materialize_grads=True)

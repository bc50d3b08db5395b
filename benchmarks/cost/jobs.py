"""The jobs that users run. Each takes a device, and gives a function that does the job once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.training.plugins import ReplayPlugin
from torch import Tensor, nn

from benchmarks.cost.strategies import naive, one_step, stream
from benchmarks.cost.workloads import DIM, QUERIES, WAYS, Step
from hdfa_plugins import HDFA, HyperbolicClassifier, Settings
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.learn2learn import HDFAHead

CLASSES, SAMPLES, WIDTH, SHOTS, BATCH = 1000, 20, 128, 5, 8


def clustered(*shape: int, device: str) -> Tensor:
    """Features (..., samples, d) around a centre for each class."""
    return (0.5 * torch.randn(*shape[:-2], 1, shape[-1]) + torch.randn(shape)).to(device)


def fit(
    device: str, classes: int = CLASSES, samples: int = SAMPLES, width: int = WIDTH, **changes: Any
) -> Step:
    x = clustered(classes, samples, width, device=device).flatten(0, 1)
    return partial(HDFA(**changes).fit, x, np.arange(classes).repeat(samples))


def answer(device: str, queries: int = 1, width: int = WIDTH, **changes: Any) -> Step:
    model: Any = fit(device, width=width, **changes)()
    return partial(model.predict_proba, torch.randn(queries, width).to(device))


def episode(
    device: str,
    batch: tuple[int, ...] = (),
    gradient: bool = True,
    head: Any = None,
    **changes: Any,
) -> Step:
    head, x = (
        head or HDFAHead(**changes),
        clustered(*batch, WAYS, SHOTS + QUERIES, DIM, device=device),
    )
    support, query = (t.flatten(-3, -2).requires_grad_() for t in x.split([SHOTS, QUERIES], -2))
    labels = (torch.arange(WAYS * SHOTS) // SHOTS).expand(*batch, -1)
    truth = (torch.arange(WAYS * QUERIES) // QUERIES).expand(*batch, -1).flatten().to(device)

    def step() -> object:
        head.fit_(support, labels)
        logits = head(query)
        if not gradient:
            return logits
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), truth)
        return torch.autograd.grad(loss, (support, query))

    return step


def plugin_step(device: str, replay: bool = False, paper: bool = False, **changes: Any) -> Step:
    """Of a small network, so that nearly all of the work is the plugin's."""
    head = HyperbolicClassifier(WIDTH) if paper else nn.Linear(WIDTH, 60)
    model = nn.Sequential(nn.Linear(32, WIDTH), nn.ReLU(), head)
    plugin = HDFAPlugin(Settings.paper(meta_steps=1) if paper else None, **changes)
    strategy = naive(model, 64, device, plugin, *([ReplayPlugin(200)] if replay else []))
    return one_step(strategy, stream([(range(50), 6), (range(50, 60), 7)], 32))


def meta_step(device: str, **changes: Any) -> Step:
    """The loss and the gradients of all the default estimator's ODEs."""
    settings = Settings.episodic(meta_steps=1, **changes)
    learner = EpisodicLearner(DIM, settings).to(device)
    x = clustered(BATCH, WAYS, SHOTS + QUERIES, DIM, device=device)
    labels = (torch.arange(WAYS * QUERIES) // QUERIES).expand(BATCH, -1).to(device)
    parameters = [p for p in learner.parameters() if p.requires_grad]
    step = GraphedGradients(lambda *own: learner.loss(Batch(*own)), parameters, settings.cuda_graph)
    return partial(step, x[:, :, :SHOTS], x[:, :, SHOTS:].flatten(1, 2), labels)


JOBS: dict[str, Callable[..., Step]] = {
    "Fit 1,000 classes of 20 × 128": fit,
    "One answer among them": answer,
    "10,000 answers among 1,000 classes of 512 dimensions": partial(
        answer, queries=10_000, width=512
    ),
    "Fit 100 classes of 500 × 512": partial(fit, classes=100, samples=500, width=512),
    "A 5-way 5-shot episode": partial(episode, gradient=False),
    "An episode with its gradient": episode,
    "8 episodes with their gradient": partial(episode, batch=(BATCH,)),
    "A plugin step": plugin_step,
    "A plugin step beside Replay": partial(plugin_step, replay=True),
    "A plugin step of the paper's method": partial(plugin_step, paper=True),
    "A meta-training step of 8 episodes": meta_step,
}

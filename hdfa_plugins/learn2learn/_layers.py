"""Which of a backbone's earlier layers help, as the validation classes show it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hdfa_plugins._support import distributed
from hdfa_plugins.episodic.attributes import AttributeRegression, Samples
from hdfa_plugins.episodic.base_classes import BaseMetric
from hdfa_plugins.episodic.learner import Batch, choose_metric
from hdfa_plugins.layers.reading import Layer, narrowed

Narrow = Callable[[Tensor], Tensor]  # from the features of all layers to those of some


def best_layers(layers: tuple[Layer, ...], merit: Callable[[Narrow], float]) -> tuple[Layer, ...]:
    """All of the `layers`, some deepest of them, or none: those with the highest `merit`."""
    if not layers:
        return ()
    candidates = (layers[start:] for start in reversed(range(len(layers) + 1)))
    best = max(candidates, key=lambda kept: merit(partial(narrowed, layers, kept)))
    return distributed.gather(best)[0]


def narrowed_batches(narrow: Narrow, batches: Sequence[Batch]) -> list[Batch]:
    return [b._replace(support=narrow(b.support), query=narrow(b.query)) for b in batches]


def narrowed_samples(narrow: Narrow, samples: Samples) -> Samples:
    return samples._replace(features=narrow(samples.features))


@torch.no_grad()
def few_shot_merit(
    features: Tensor, rows: Tensor, validation: Sequence[Batch], narrow: Narrow
) -> float:
    """Of the nearest class mean, after whitening by the base `features` of the classes `rows`."""
    features = narrow(features)
    metric = BaseMetric(features.shape[1]).to(features.device)
    metric.fit(features, rows)
    return choose_metric(metric, narrowed_batches(narrow, validation), boosts=[0.0])


@torch.no_grad()
def zero_shot_merit(seen: Samples, validation: Samples, narrow: Narrow) -> float:
    """Of ridge regression from the attributes, after whitening by the `seen` classes."""
    seen, validation = narrowed_samples(narrow, seen), narrowed_samples(narrow, validation)
    model = AttributeRegression(seen.features.shape[1], whiten=True).to(seen.features.device)
    return model.choose(model.fit_most(seen), validation)

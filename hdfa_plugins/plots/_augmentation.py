"""Explicit draws from the distributions that HDFA trains on in closed form."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.classifier.inputs import places_of
from hdfa_plugins.core.estimators.paper import Synthesiser, nearest_pairs

_PAIRS = 16


class Augmentation(NamedTuple):
    """Features as HDFA holds them: tangent vectors at the origin, of radius about 1."""

    classes: list[int | str]
    augmented: Tensor  # (classes, draws, d)
    pairs: list[tuple[int | str, int | str]]  # the two parents of each synthetic class
    synthetic: Tensor  # (pairs, draws, d)
    curvature: float
    embed: Callable[[Tensor], Tensor]  # takes the backbone's features there, differentiably


@torch.no_grad()
def augment(
    model: HDFA, classes: Sequence[Any] | None = None, *, draws: int = 30, seed: int = 0
) -> Augmentation:
    """Draw features of a fitted model's `classes`, and of the synthetic classes between them.

    The pairs come most alike first, and `model.settings.pairs` bounds their number. A model that
    is fitted without synthetic classes, as by default, shows up to 16 that it could have had.
    """
    state, known = snapshot_of(model).model, model.classes
    names = known if classes is None else chosen(classes, known)
    if draws < 1:
        raise ValueError(f"draws must be 1 or more, but it is {draws}.")
    statistics = state.statistics
    rows = statistics.rows_of(statistics.classes.new_tensor([known.index(n) for n in names]))
    moments = state.moments().select(rows)
    assert moments.basis is not None
    distributions = state.estimator(moments)
    if not model.settings.pairs:
        synthesise = Synthesiser(
            moments.mean.shape[-1], replace(model.settings, pairs=_PAIRS), False
        )
        distributions = distributions._replace(
            synthetic=synthesise(distributions.real, moments.basis)[0]
        )
    with seeded(seed, rows.device):
        drawn = distributions.all_classes().sample(draws, distributions.kappa) @ moments.basis.mT
    parents = zip(
        *nearest_pairs(distributions.real.prototype, len(drawn) - len(names)), strict=True
    )
    return Augmentation(
        names,
        drawn[: len(names)],
        [(names[first], names[second]) for first, second in parents],
        drawn[len(names) :],
        -(float(distributions.kappa) ** 2),
        state.classifier.transform,
    )


def chosen(classes: Sequence[Any], known: Sequence[int | str]) -> list[int | str]:
    """`classes` as plain labels without repeats, all of them among `known`."""
    listed = classes.tolist() if isinstance(classes, Tensor) else np.ravel(classes).tolist()
    names = list(dict.fromkeys(listed))
    if not names:
        raise ValueError("No class was named. Name at least one.")
    places_of(names, known)
    return names

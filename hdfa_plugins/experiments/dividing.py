"""Dividing samples into training and test, and classes into three parts, where data does not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hdfa_plugins._support.devices import shuffled
from hdfa_plugins._support.messages import some
from hdfa_plugins.data import ClassSplit, FeatureSet, ZeroShotSet


def train_test_mask(
    labels: Tensor,
    is_train: Tensor | None,
    seed: int,
    class_names: Sequence[str] | None = None,
) -> Tensor:
    """Mark the training samples (N,): `is_train`, or else a seeded 80% of each class.

    An `is_train` that is true throughout holds no test split, and counts as absent.
    """
    if is_train is not None and not is_train.all():
        if lacking := sorted(set(labels.tolist()) - set(labels[is_train].tolist())):
            named = [class_names[label] for label in lacking] if class_names else lacking
            raise ValueError(
                f"Class {some(named)} has test samples but no training samples. Give it some, "
                "remove it, or leave the split out to get a random one."
            )
        return is_train
    generator = torch.Generator().manual_seed(seed)
    mask = torch.ones(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        held_out = max(1, round(len(rows) / 5)) if len(rows) > 1 else 0
        mask[shuffled(rows, generator)[:held_out]] = False
    if mask.all():
        raise ValueError("Every class has one sample, which leaves none to test on. Add samples.")
    return mask


def random_split(n_classes: int, seed: int) -> ClassSplit:
    """Divide the classes at random, in the proportions 64/16/20."""
    if n_classes < 3:
        raise ValueError(
            f"Training, validation and test need a class each, and there are only {n_classes}."
        )
    order = shuffled(torch.arange(n_classes, device="cpu"), torch.Generator().manual_seed(seed))
    val, test = max(1, round(0.16 * n_classes)), max(1, round(0.2 * n_classes))
    parts = order.split([n_classes - val - test, val, test])
    return ClassSplit(*(sorted(part.tolist()) for part in parts))


def zero_shot_set(
    feature_set: FeatureSet, attributes: Tensor, class_split: ClassSplit, seed: int
) -> ZeroShotSet:
    """Make the split's test classes unseen, and hold test samples out of its other classes."""
    labels, names = feature_set.labels, feature_set.class_names
    train, val, unseen = (torch.isin(labels, torch.tensor(part)) for part in class_split)
    seen = train | val
    given = None if feature_set.is_train is None else feature_set.is_train[seen]
    fit = torch.zeros_like(seen)
    fit[seen] = train_test_mask(labels[seen], given, seed, names)
    rows = (mask.nonzero()[:, 0] for mask in (train & fit, val & fit, seen & ~fit, unseen))
    return ZeroShotSet(feature_set.features, labels, names, attributes, *rows)

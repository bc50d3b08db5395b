"""The closed-form losses' error against Monte Carlo, and the error of the hard negatives."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from benchmarks.inputs import CIFAR_FEATURES, arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins.core.distributions import ClassNormals, wrap
from hdfa_plugins.core.inner_loop import by_autograd, descend_normalised
from hdfa_plugins.core.losses import Objective, augmentation_loss
from hdfa_plugins.core.preprocessing import FeatureTransform
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import ClassStatistics, Moments
from hdfa_plugins.core.summaries import Block

SCALES, CURVATURES, HARD_NEGATIVES = (1, 5, 10, 20), (-0.003, -1.0), (8, 16, 24, 32)
BATCHES, DRAWS = 8, 50


def read_moments(path: Path, rank: int) -> Moments:
    with np.load(path) as file:
        rows = file["is_train"].astype(bool) if "is_train" in file else slice(None)
        features = torch.from_numpy(file["features"][rows]).float()
        labels = torch.from_numpy(np.unique(file["labels"].ravel()[rows], return_inverse=True)[1])
    transform, statistics = (
        FeatureTransform(features.shape[1]),
        ClassStatistics(features.shape[1], rank),
    )
    transform.observe(features)
    for label in labels.unique().tolist():
        statistics.add([Block(label, transform(features[labels == label]))])
    return statistics.moments()


def evaluate(loss: Objective, weights: Tensor) -> tuple[Tensor, Tensor]:
    weights = weights.detach().requires_grad_()
    value = loss(weights).mean()
    return value.detach(), torch.autograd.grad(value, weights)[0].flatten()


def error(found: tuple[Tensor, Tensor], truth: tuple[Tensor, Tensor]) -> str:
    return f"{found[0] / truth[0] - 1:+.1%}, {cosine_similarity(found[1], truth[1], 0):.3f}"


def against_sampling(classes: ClassNormals, kappa: Tensor) -> Iterator[list[str]]:
    weights = normalize(classes.prototype, dim=-1)
    for scale in SCALES:
        draws = (
            evaluate(augmentation_loss("sampled", classes, kappa, scale, draws=DRAWS), weights)
            for _ in range(BATCHES)
        )
        values, gradients = (torch.stack(parts) for parts in zip(*draws, strict=True))
        truth = values.mean(), gradients.mean(0)
        agreement = cosine_similarity(gradients[::2].sum(0), gradients[1::2].sum(0), 0)
        yield [
            str(scale),
            f"{truth[0]:.3f} ± {values.std() / BATCHES**0.5:.3f}, {agreement:.3f}",
            *(
                error(evaluate(augmentation_loss(kind, classes, kappa, scale), weights), truth)
                for kind in ("geodesic", "paper")
            ),
        ]


def against_all_rivals(classes: ClassNormals, kappa: Tensor) -> Iterator[list[str]]:
    for scale in SCALES:
        exact = augmentation_loss("geodesic", classes, kappa, scale)
        start = normalize(classes.prototype, dim=-1)
        with torch.no_grad():
            gradient = by_autograd(exact, kappa)
            fitted = descend_normalised(
                gradient, start, kappa, 10, torch.tensor(0.3 / scale), torch.ones(())
            )
        losses = [augmentation_loss("geodesic", classes.with_rank(0), kappa, scale)]
        losses += [
            augmentation_loss("geodesic", classes, kappa, scale, hard_negatives=k)
            for k in HARD_NEGATIVES
        ]
        for name, weights in [("start", start), ("fitted", fitted)]:
            truth = evaluate(exact, weights)
            yield [str(scale), name, *(error(evaluate(loss, weights), truth) for loss in losses)]


def main() -> None:
    moments = read_moments(arguments(__doc__).data / CIFAR_FEATURES, Settings().rank)
    torch.manual_seed(0)
    sampling, shortcut = [], []
    for c in CURVATURES:
        kappa = torch.full((1, 1), (-c) ** 0.5)
        classes = wrap(moments.mean, moments.residual, moments.factor, kappa)
        sampling += [[f"{c:g}", *row] for row in against_sampling(classes, kappa)]
        shortcut += [[f"{c:g}", *row] for row in against_all_rivals(classes, kappa)]
    count, rank, dim = classes.factor.shape
    write_section(
        "parts",
        "Error of the closed forms",
        f"The features of {count} CIFAR-100 classes, {dim} dimensions, "
        f"rank {rank}. Weights "
        "start at the class means, scaled to unit norm. A cell gives the relative error of the "
        "mean loss, then the cosine between the two gradients for the weights.",
        "### Against Monte Carlo",
        f"The sampled loss takes {BATCHES * DRAWS} draws a class; ± is its standard error, "
        "and its cosine is between two halves of the draws, which shows the noise. The "
        "paper's loss has other logits than the distance, so it is not an estimate of it.",
        markdown(["c", "Scale", "Sampled", "Geodesic", "Paper"], sampling),
        "### The hard negatives",
        "The geodesic loss when a class's factor meets only its nearest weights, against the same "
        "loss when it meets every weight. Fitted weights have taken 10 steps on the latter.",
        markdown(
            ["c", "Scale", "Weights", *(f"{k} negatives" for k in (0, *HARD_NEGATIVES))], shortcut
        ),
    )


if __name__ == "__main__":
    main()

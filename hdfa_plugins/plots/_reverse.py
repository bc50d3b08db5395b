"""From features back to images."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import evaluating
from hdfa_plugins.geometry import distance
from hdfa_plugins.plots._augmentation import Augmentation


class Reversal(NamedTuple):
    images: Tensor  # (N, ...), as the generator gives them
    latents: Tensor  # (N, ...)
    distances: Tensor  # (N,): from each image's feature to the one asked for


def reverse_map(
    features: Tensor,
    augmentation: Augmentation,
    backbone: Callable[[Tensor], Tensor],
    generator: Callable[[Tensor], Tensor],
    latents: Tensor,
    *,
    start_images: Tensor | None = None,
    pixel_weight: float = 10.0,
    prior_weight: float = 0.1,
    steps: int = 200,
    lr: float = 0.05,
) -> Reversal:
    """Find images whose features are `features` (N, d), which come from `augmentation`.

    Adam moves each of the N starting `latents` z to minimise

        d(embed(backbone(generator(z))), feature) + prior_weight · mean(z²)

    With `start_images`, as in the papers, z is first fitted to those images and their features,
    with pixel_weight · mean squared pixel error added. Modules run in eval mode, and their
    parameters, gradients and modes are left as they were.

    Unrelated features are about 2.8 apart. Large `distances` in the result mean that the generator
    cannot make the feature, or that the search stalled, so start from the feature's own class.
    """
    dim = augmentation.augmented.shape[-1]
    if features.shape != (len(latents), dim):
        raise ValueError(
            f"Expected features of shape ({len(latents)}, {dim}), one for each latent, but got "
            f"{tuple(features.shape)}. Use flatten(0, 1) on the draws of several classes."
        )

    def encode(images: Tensor) -> Tensor:
        found = backbone(images)
        if found.shape != features.shape:
            raise ValueError(
                f"The backbone gives {tuple(found.shape)} for {len(latents)} images, not "
                f"{tuple(features.shape)}. Pass the one whose features the model was fitted on."
            )
        return augmentation.embed(found.to(features.device))

    def descend(z: Tensor, target: Tensor, pixels: Tensor | None) -> Tensor:
        def loss(z: Tensor) -> Tensor:
            images = generator(z)
            apart = distance(encode(images), target, augmentation.curvature).sum()
            misfit = 0.0 if pixels is None else (images - pixels).square().mean()
            return apart + len(z) * pixel_weight * misfit

        return _minimise(loss, z, steps, lr, prior_weight)

    with torch.no_grad(), ExitStack() as stack:
        for network in (generator, backbone):
            if isinstance(network, nn.Module):
                stack.enter_context(evaluating(network))
        if start_images is not None:
            if start_images.shape != (made := generator(latents).shape):
                raise ValueError(
                    f"start_images has shape {tuple(start_images.shape)}, but the generator gives "
                    f"{tuple(made)}. Give one image for each latent, in the generator's format."
                )
            latents = descend(latents, encode(start_images), start_images)
        latents = descend(latents, features, None)
        images = generator(latents)
        return Reversal(images, latents, distance(encode(images), features, augmentation.curvature))


def _minimise(
    loss: Callable[[Tensor], Tensor], start: Tensor, steps: int, lr: float, prior_weight: float
) -> Tensor:
    z = start.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([z], weight_decay=2 * prior_weight / z[0].numel())
    for step in progress(range(steps), "Reverse mapping"):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        with torch.enable_grad():
            value = loss(z)
        if value.requires_grad:
            (z.grad,) = torch.autograd.grad(value, z, allow_unused=True)
        if z.grad is None:
            raise ValueError(
                "No gradient leads from the features to the latents. The generator and the "
                "backbone must not detach, nor run under torch.no_grad()."
            )
        if not z.grad.isfinite().all():
            raise FloatingPointError(
                f"The gradient is not finite at step {step}. Check the features and the "
                "generator's output for NaN, or lower lr."
            )
        optimizer.step()
    return z.detach()


def image_grid(rows: Mapping[str, Tensor], columns: Sequence[object] = ()) -> Figure:
    """Named rows of images with values from 0 to 1: (N, H, W), (N, 1, H, W) or (N, 3, H, W)."""
    shaped = {name: x.unsqueeze(1) if x.ndim == 3 else x for name, x in rows.items()}
    if not rows or any(x.ndim != 4 or x.shape[1] not in (1, 3) for x in shaped.values()):
        raise ValueError(
            f"The rows have shapes {[tuple(x.shape) for x in rows.values()]}. Give at least one, "
            "each of shape (N, H, W), (N, 1, H, W) or (N, 3, H, W)."
        )
    width = max(map(len, shaped.values()))
    figure = Figure((1.6 + 0.62 * width, 0.3 + 0.62 * len(rows)), layout="compressed")
    grid = figure.add_gridspec(len(rows), width)
    for row, (name, images) in enumerate(shaped.items()):
        for column, image in enumerate(images.detach().cpu().float().clamp(0, 1)):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
            if column == 0:
                axes.set_ylabel(name, rotation=0, ha="right", va="center", parse_math=False)
            if row == 0 and column < len(columns):
                axes.set_title(str(columns[column]), fontsize=10, parse_math=False)
    return figure

"""The augmentation loss among many classes, in time that grows as their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.losses import Objective
from hdfa_plugins.core.ragged import taken

# A class meets at most this many weights: its block's, and as many of the nearest outside it.
MOST_RIVALS = 256


def in_blocks(bind: Callable[[Classes], Objective], classes: Classes) -> Objective:
    """`bind(classes)`, in which a class meets only weights near its own block of alike classes."""
    if classes.prototype.ndim > 2 or len(classes.prototype) <= MOST_RIVALS:
        return bind(classes)
    directions = torch.nn.functional.normalize(classes.prototype.detach(), dim=-1)
    blocks = _halved(directions)
    pieces = blocks.split(at_once(blocks.device, blocks.shape[1] * len(directions)))
    likeness = torch.cat([(directions[piece] @ directions.mT).amax(1) for piece in pieces])
    outside = likeness.scatter(1, blocks, -2).topk(MOST_RIVALS - blocks.shape[1]).indices
    rows, places = (
        torch.cat([blocks, outside], 1),
        torch.arange(blocks.numel(), device=blocks.device),
    )
    order = blocks.new_zeros(len(directions))
    order.scatter_reduce_(0, blocks.flatten(), places, "amax")
    most = at_once(blocks.device, 4 * blocks.shape[1] * MOST_RIVALS)
    losses = [bind(Classes(*(t[piece] for t in classes))) for piece in blocks.split(most)]

    def objective(weights: Tensor) -> Tensor:
        pairs = zip(losses, torch.embedding(weights, rows).split(most), strict=True)
        return torch.cat([loss(own) for loss, own in pairs]).flatten()[order]

    return objective


def _halved(points: Tensor) -> Tensor:
    """Blocks (B, n) of rows, each halved across its direction of most variance until it is small.

    The middle row of an odd block goes to both halves, which keeps all blocks of one size.
    """
    rows = torch.arange(len(points), device=points.device)[None]
    while rows.shape[1] > MOST_RIVALS * 2 // 3:
        own, half = points[rows], (rows.shape[1] + 1) // 2
        own = own - own.mean(1, keepdim=True)
        # Power iteration from the farthest point, so that the order of the classes plays no part.
        along = own @ taken(own, own.square().sum(-1).argmax(1, keepdim=True)).mT
        for _ in range(4):
            along = own @ torch.nn.functional.normalize(own.mT @ along, dim=1)
        rows = rows.gather(1, along.squeeze(-1).argsort())
        rows = torch.cat([rows[:, :half], rows[:, -half:]])
    return rows

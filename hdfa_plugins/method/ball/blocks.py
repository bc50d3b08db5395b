"""The augmentation loss among many classes, in time that grows as their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins.method.ball.distributions import Classes
from hdfa_plugins.method.ball.losses import Objective

# A class meets at most this many weights: its block's, and as many of the nearest outside it.
MOST_RIVALS = 256


def in_blocks(bind: Callable[[Classes], Objective], classes: Classes) -> Objective:
    """`bind(classes)`, in which a class meets only weights near its own block of alike classes."""
    if classes.prototype.ndim > 2 or len(classes.prototype) <= MOST_RIVALS:
        return bind(classes)
    directions = torch.nn.functional.normalize(classes.prototype.detach(), dim=-1)
    blocks = _halve(directions, torch.arange(len(directions), device=directions.device))
    losses, met = [bind(classes.select(block)) for block in blocks], []
    for block in blocks:
        likeness = (directions[block] @ directions.mT).amax(0).index_fill(0, block, -2)
        met.append(torch.cat([block, likeness.topk(MOST_RIVALS - len(block)).indices]))
    rows, order = torch.stack(met), torch.cat(blocks).argsort()

    def objective(weights: Tensor) -> Tensor:
        gathered = torch.embedding(weights, rows).unbind()
        return torch.cat([loss(own) for loss, own in zip(losses, gathered, strict=True)])[order]

    return objective


def _halve(points: Tensor, rows: Tensor) -> list[Tensor]:
    """Split `rows` across their direction of most variance, until the parts are small enough."""
    if len(rows) <= MOST_RIVALS * 2 // 3:
        return [rows]
    own = points[rows] - points[rows].mean(0)
    # Power iteration from the farthest point, so that the order of the classes plays no part.
    along = own @ own[own.square().sum(-1).topk(1).indices].mT
    for _ in range(4):
        along = own @ torch.nn.functional.normalize(own.mT @ along, dim=0)
    halves = rows[along.squeeze(1).argsort()].tensor_split(2)
    return [block for half in halves for block in _halve(points, half)]

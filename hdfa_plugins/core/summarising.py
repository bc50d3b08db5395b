"""Summaries of classes, from their samples or from two earlier summaries.

Classes that take the same path are padded and done together, so a class's summary does not depend
on the others that came with it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.core.copies import distinct, overlap
from hdfa_plugins.core.cuts import Cuts, levels_of
from hdfa_plugins.core.parts import Parts, divide, numbers_a_row, path_of
from hdfa_plugins.core.ragged import (
    Numbers,
    alike,
    column,
    packed,
    padded_places,
    padded_to,
)
from hdfa_plugins.core.scatter import SPARE, leading_directions
from hdfa_plugins.core.summary import Summary, Tally, picked

_HEAVIEST_PROBE = 1.5  # times an average sample. Leaving out a heavier one would change too much.
_LEAST_ROUNDED = 0.05  # of a class. Rounding its factor would swallow a smaller addition.


class Block(NamedTuple):
    label: int
    rows: Tensor  # (N, d) features of that class
    weights: Tensor | None = None  # (N,)

    def select(self, index: Tensor | slice) -> "Block":
        weights = None if self.weights is None else self.weights[index]
        return Block(self.label, self.rows[index], weights)


class Summariser(NamedTuple):
    rank: int
    quota: int  # of probes a class
    cuts: Cuts  # takes what the factors leave out

    def summaries(self, blocks: Iterable[Block]) -> Iterator[Summary]:
        """The labels come in the blocks' order, and none stands twice in a summary."""
        waiting, room = dict[int, Block](), 0
        for block in blocks:
            if waiting and (block.label in waiting or room < len(block.rows)):
                yield self._of_blocks(list(waiting.values()))
                waiting = {}
            if not waiting:
                room = at_once(block.rows.device, numbers_a_row(block.rows.shape[1]))
            waiting[block.label], room = block, room - len(block.rows)
        if waiting:
            yield self._of_blocks(list(waiting.values()))

    def joined(self, pairs: Sequence[tuple[tuple[Summary, int], ...]]) -> Iterator[Summary]:
        """Of each pair of places, whose two summaries are of one class."""
        if not pairs:
            return
        mean = pairs[0][0][0].mean
        most = at_once(mean.device, 2 * self.rank * numbers_a_row(dim := mean.shape[1]))
        for start in range(0, len(pairs), most):
            first, second = map(picked, zip(*pairs[start : start + most], strict=True))
            a, b = first.tally, second.tally
            rows, size = a.rank + b.rank + 1, _together(a, b)[0]
            path = path_of(dim, size, a.parts + b.parts, rows.clip(max=min(self.rank, dim)))
            for group in alike(*self._path(rows, rows, dim), rows > dim, *path):
                old, new = (picked([(side, row) for row in group]) for side in (first, second))
                yield self._join(old, new, tuple(key[group[0]] for key in path))

    def _path(self, rows: Numbers, spanned: Numbers, dim: int) -> tuple[Numbers, ...]:
        """What decides how `leading_directions` works, and a size that bounds the padding."""
        exact, long = spanned.clip(max=dim) <= self.rank, rows > 2 * (self.rank + SPARE)
        return exact, long, spanned < dim, np.log2(rows).astype(int)

    def _of_blocks(self, blocks: list[Block]) -> Summary:
        labels, samples, given = zip(*blocks, strict=True)
        x, count = torch.cat(samples), np.array(list(map(len, samples)))
        owners = np.arange(len(blocks)).repeat(count)
        places, which, sketch = distinct(x, owners)
        each = (np.ones(n) if w is None else w.cpu() for n, w in zip(count, given, strict=True))
        weights, owners = np.bincount(which, np.concatenate(list(each))), owners[places]
        mass, different = np.bincount(owners, weights), np.bincount(owners)
        size = np.bincount(owners, weights**0.5) ** 2 / mass
        rank = (different - 1).clip(max=min(self.rank, dim := x.shape[1]))
        tally = Tally(np.array(labels), count, mass, size, sketch, rank, 0 * rank, 0 * rank)
        path, found = path_of(dim, size, different, rank), dict[int, tuple[Summary, int]]()
        for group in alike(*self._path(different, different - 1, dim), *path):
            own, present = padded_places(different[group])
            own = np.flatnonzero(np.isin(owners, group))[own]
            share, keys = weights[own] * present / mass[group, None], (k[group[0]] for k in path)
            some = Tally(*(field[group] for field in tally))
            found |= self._of_samples(some, x[places[own]], share, tuple(keys)).places()
        return picked([found[label] for label in labels])

    def _of_samples(
        self, tally: Tally, rows: Tensor, shares: Numbers, path: tuple[int, ...]
    ) -> Summary:
        """From (C, N, d) samples and their shares (C, N), which are zero at padding."""
        relative = shares * tally.size[:, None]
        share, weight = column(shares, rows), column(relative, rows)
        mean = rows[:, :1] + share.mT @ (rows - rows[:, :1])  # exact where a column is constant
        deviations, spanned = rows - mean, rows.shape[1] - 1
        factor, remainder = self._truncated(deviations * weight.sqrt(), spanned, tally, 0, True)
        no_shape = rows.new_zeros(*shares.shape, 0, rows.shape[-1])
        samples = Parts(share[..., 0], deviations, no_shape, torch.zeros_like(share[..., 0]))
        parts, counts = divide(samples, tally.size, factor, path)
        light = (shares > 0) & (relative <= _HEAVIEST_PROBE)
        light &= light.cumsum(1) <= self.quota
        probes = torch.cat([packed(weight, light), packed(deviations, light)], -1)
        tally = tally._replace(parts=counts, probes=light.sum(1))
        return Summary(tally, mean[:, 0], factor, remainder, probes, parts)

    def _join(self, first: Summary, second: Summary, path: tuple[int, ...]) -> Summary:
        """Chan's update on scatter factors, truncated back to the leading directions."""
        (a, b), step = (first.tally, second.tally), second.mean - first.mean
        (size, copies, sketch), mass = _together(a, b), a.mass + b.mass
        mean = first.mean + step * column(b.mass / mass, step)
        # Of the two scatters: 1, but for weights and copies.
        gains = [column(size / mass * own.mass / own.size, step) for own in (a, b)]
        sides = list(zip((first, second), gains, strict=True))
        between = step * column((size * a.mass * b.mass) ** 0.5 / mass, step)
        rows = [own.factor * gain.sqrt()[..., None] for own, gain in sides]
        present = [*(padded_places(own.rank)[1] for own in (a, b)), np.ones((len(size), 1), bool)]
        stack = packed(torch.cat([*rows, between[:, None]], 1), np.concatenate(present, 1))
        rank = (a.rank + b.rank + 1).clip(max=min(self.rank, step.shape[1]))
        tally = Tally(a.label, a.count + b.count, mass, size, sketch, rank, a.parts, a.probes)
        before = first.remainder * gains[0][:, 0] + second.remainder * gains[1][:, 0]
        rounded = b.mass > _LEAST_ROUNDED * mass
        factor, remainder = self._truncated(stack, stack.shape[1], tally, before, rounded)
        scatter = (factor.square().sum((1, 2)) + remainder).clamp_min(1e-30)

        # A job that was retried brings probes whose twins are among the older ones.
        retried, width = copies > b.size / 2, max(own.parts.factor.shape[2] for own, _ in sides)
        twins = gains[1] * column(retried * copies / a.size, step)
        pieces, probes, kept = [], [], []
        for own, gain, whole in (first, gains[0] + twins, a.probes), (second, gains[1], 0):
            (share, offset, shape, spread), moved = own.parts, (own.mean - mean)[:, None]
            variance = (own.factor.square().sum((1, 2)) + own.remainder) / scatter
            share = share * column(own.tally.mass / mass, step)
            spread = spread * variance[:, None] * column(size / own.tally.size, step)
            pieces.append(
                (share, offset + moved, padded_to(shape, (share.shape[1], width)), spread)
            )
            weight, deviations = own.probes.tensor_split([1], -1)
            probes.append(torch.cat([weight * gain[..., None], deviations + moved], -1))
            # Each gives probes in proportion to its samples, as far as it has them.
            due = np.where(retried, whole, np.ceil(self.quota * own.tally.mass / mass))
            kept.append(np.arange(weight.shape[1]) < np.minimum(due, own.tally.probes)[:, None])
        both = Parts(*(torch.cat(pair, 1) for pair in zip(*pieces, strict=True)))
        (parts, counts), chosen = divide(both, size, factor, path), np.concatenate(kept, 1)
        tally = tally._replace(parts=counts, probes=chosen.sum(1))
        return Summary(tally, mean, factor, remainder, packed(torch.cat(probes, 1), chosen), parts)

    def _truncated(
        self,
        rows: Tensor,
        spanned: int,
        tally: Tally,
        before: Tensor | int,
        rounded: Numbers | bool,
    ) -> tuple[Tensor, Tensor]:
        """The factor and the remainder. One that lacks something anyway is rounded, for files."""
        factor, rest = leading_directions(rows, min(self.rank, spanned))
        if min(spanned, rows.shape[-1]) <= self.rank:
            factor = factor * column(padded_places(tally.rank)[1], rows)
            return factor, before + rows.new_zeros(len(rows))
        coarse = column(np.reshape(rounded, (-1, 1)), rows) > 0
        factor = factor.bfloat16().to(rows).where(coarse, factor)
        remainder = before + rest.square().sum((1, 2))
        self.cuts.add_rows(rest, levels_of(factor, remainder, column(tally.size, rows)[:, 0]))
        return factor, remainder


def _together(a: Tally, b: Tally) -> tuple[Numbers, Numbers, Numbers]:
    """The size of two sets of samples together, how many both have, and their sketch."""
    sketch, shared = overlap(a.sketch, b.sketch)
    copies = np.minimum(np.minimum(a.size, b.size), shared / (1 + shared) * (a.size + b.size))
    each = [own.mass / own.size for own in (a, b)]
    roots = sum((own.size - copies) * w**0.5 for own, w in zip((a, b), each, strict=True))
    return (roots + copies * sum(each) ** 0.5) ** 2 / (a.mass + b.mass), copies, sketch

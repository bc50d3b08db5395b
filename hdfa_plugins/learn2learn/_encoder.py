"""From the wrappers' samples to features, through the user's backbone if there is one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from hdfa_plugins._support import distributed
from hdfa_plugins._support.devices import full_precision, present_autocast, sent
from hdfa_plugins._support.messages import progress, require_covariance_memory
from hdfa_plugins._support.modules import (
    check_finite,
    evaluating,
    refuse_batch_statistics,
    seeded,
    training,
)
from hdfa_plugins.core.batched import places_by_class, places_in_class
from hdfa_plugins.episodic.learner import Batch
from hdfa_plugins.layers.reading import Layer
from hdfa_plugins.layers.search import TRIAL_SAMPLES, Wanted, find_layers
from hdfa_plugins.learn2learn._episodes import Episode
from hdfa_plugins.learn2learn._outputs import Reader, in_chunks
from hdfa_plugins.learn2learn._tasks import FewShotTasks, Tasks

_CHUNK, _WHOLE = 256, 2**30
_EPISODES_AT_ONCE = 40
_NUMBERS_AT_ONCE = 2**22  # in their features, which bounds the memory of large episodes
_BASE_SAMPLES = 50_000
# A support is padded to its largest class. It may then have this many rows, or this many times its
# own, whichever is more.
_PADDED_ROWS, _MOST_PADDING = 8192, 8
_BATCHES = (
    "The learner reads a batch of samples, in the form that its backbone takes. Pass a single "
    "sample as x[None], and a list of transformed images as torch.stack(images)."
)


class Encoder:
    """Features are (N, d) on `device`, which defaults to the backbone's."""

    def __init__(
        self,
        backbone: nn.Module | None = None,
        device: torch.device | str | None = None,
        workers: int = 0,
        show_progress: bool = True,
    ) -> None:
        # Meta-training averages the gradients itself, so DistributedDataParallel is not needed.
        if isinstance(backbone, nn.parallel.DistributedDataParallel):
            backbone = backbone.module
        self.backbone = nn.Identity() if backbone is None else backbone
        refuse_batch_statistics(self.backbone)
        if device is not None:
            self.backbone.to(device)
        self._device, self.reader = torch.empty(0, device=device).device, Reader(self.backbone)
        self.workers, self.show_progress = workers, show_progress
        self.tuning = self._train_mode = False
        self._autocast: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def device(self) -> torch.device:
        weight = next(self.backbone.parameters(), None)
        return self._device if weight is None else weight.device

    def to(self, device: torch.device | str) -> None:
        self.backbone.to(device)
        self._device = torch.empty(0, device=device).device

    @contextmanager
    def autocast_backbone_only(self) -> Iterator[None]:
        """Inside the block, the caller's autocast reaches the backbone and no decomposition."""
        before = self._autocast
        if torch.is_autocast_enabled(self.device.type):
            self._autocast = present_autocast(self.device)
        try:
            with full_precision(self.device):
                yield
        finally:
            self._autocast = before

    def __call__(self, samples: Any) -> Tensor:
        through = self.tuning and torch.is_grad_enabled()
        mode, size = (training, _WHOLE) if through and self._train_mode else (evaluating, _CHUNK)
        with mode(self.backbone), torch.set_grad_enabled(through), self._autocast():
            try:
                parts = [self.reader(chunk) for chunk in in_chunks(samples, size, self.device)]
            except Exception as error:
                error.add_note(_BATCHES)
                raise
        features = (torch.cat(parts) if parts[1:] else parts[0]).float()
        if not features.detach().sum().isfinite():
            check_finite(features, "The features", "Check the data and the backbone.")
        return features

    def find_layers(self, tasks: Tasks, wanted: Wanted) -> tuple[Layer, ...]:
        """Read the `wanted` layers from now on, as some samples of `tasks` show them."""

        def run() -> Tensor:
            with evaluating(self.backbone), seeded(0, self.device), self._autocast():
                return self.reader.last(samples)

        self.reader.layers = ()
        has_weights = next(self.backbone.parameters(), None) is not None
        if wanted and (wanted != "auto" or has_weights):
            samples = next(in_chunks(tasks._episode(0).query, TRIAL_SAMPLES, self.device))
            with evaluating(self.backbone), self._autocast():
                self.reader.last(samples)  # The first pass may run twice, to settle the output.
            self.reader.layers = distributed.gather(find_layers(self.backbone, run, wanted))[0]
        return self.reader.layers

    @contextmanager
    def fine_tuning(self, rate: float, train_mode: bool) -> Iterator[None]:
        if not (math.isfinite(rate) and rate >= 0):
            raise ValueError(f"backbone_lr must be zero or more, but it is {rate}.")
        if rate and not any(p.requires_grad for p in self.backbone.parameters()):
            raise ValueError(
                "backbone_lr is set, but there is no backbone with trainable parameters. Pass "
                "one, or leave backbone_lr at 0."
            )
        if train_mode and not rate:
            raise ValueError("train_mode is for a backbone that trains. Set backbone_lr too.")
        self.tuning, self._train_mode = rate > 0, train_mode
        try:
            yield
        finally:
            self.tuning = False

    @torch.no_grad()
    def classes(
        self, tasks: Tasks, everything: bool = False, most: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Features of every class, and each one's row in `tasks.classes`. Ranks share the work."""
        count, ranks = len(tasks.classes), distributed.world_size()
        limit = None if everything else most or max(20, _BASE_SAMPLES // count)
        rows = range(distributed.rank(), count, ranks)
        mine = []
        for row in progress(rows, "Reading classes", show=self.show_progress):
            mine.append(
                torch.cat([self(part) for part in tasks._samples(row, limit, _CHUNK)]).cpu()
            )
            require_covariance_memory(mine[0].shape[1])
        shares = distributed.gather(mine)
        features = [shares[row % ranks][row // ranks] for row in range(count)]
        sizes = torch.tensor([len(part) for part in features])
        return torch.cat(features).to(self.device), torch.repeat_interleave(sizes).to(self.device)

    def episodes(self, tasks: Tasks, indices: Sequence[int], title: str = "") -> Iterator[Any]:
        # With a generator of its own, the loader leaves the global one alone.
        loader = DataLoader(
            _Unbounded(tasks),
            batch_size=None,
            sampler=indices,
            num_workers=self.workers,
            generator=torch.Generator(),
        )
        yield from progress(loader, title, len(indices), self.show_progress and bool(title))

    def training_episodes(self, tasks: Tasks, steps: int, batch: int) -> Iterator[list[Any]]:
        """Each step's episodes. The ranks together see what one process would."""
        ranks = distributed.world_size()
        share = math.ceil(batch / ranks)
        episodes = self.episodes(tasks, range(distributed.rank(), steps * share * ranks, ranks))
        while step := list(islice(episodes, share)):
            yield step

    def batches(self, tasks: FewShotTasks, count: int, title: str = "") -> Iterator[Batch]:
        """The first `count` episodes as features, a few at a time."""
        episodes = map(self.encode, self.episodes(tasks, range(count), title))
        while some := within(islice(episodes, _EPISODES_AT_ONCE), _NUMBERS_AT_ONCE):
            yield from stack(some)

    def encode(self, episode: Episode) -> Batch:
        parts = episode.support, episode.query
        if self.tuning and self._train_mode and torch.is_grad_enabled() and _join(*parts):
            # One pass, so that both are normalised by the same batch.
            support, query = self(torch.cat(parts)).tensor_split([len(episode.support)])
        else:
            support, query = map(self, parts)
        support, mask = pad_by_class(
            support, episode.support_labels.cpu().numpy(), (len(episode.classes),)
        )
        return Batch(support, query, sent(episode.query_labels, self.device), mask=mask)


def within(batches: Iterable[Batch], numbers: int) -> list[Batch]:
    """The first of the `batches`, up to that with which their features hold so many `numbers`."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (numbers := numbers - batch.support.numel() - batch.query.numel()) <= 0:
            break
    return taken


def _join(first: Any, second: Any) -> bool:
    return isinstance(first, Tensor) and first.shape[1:] == second.shape[1:]


def pad_by_class(
    features: Tensor, rows: np.ndarray, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor | None]:
    """Features by the `rows` of their classes, which take that shape. Equal shots need no mask.

    A class that dwarfs all others gives evenly spaced rows, which bounds the padding.
    """
    counts = np.bincount(rows)
    most = max(_PADDED_ROWS, _MOST_PADDING * len(rows)) // len(counts)
    kept = np.flatnonzero(places_in_class(rows) * most % counts[rows] < most)
    places, present = (t.reshape(*shape, -1) for t in places_by_class(rows[kept]))
    mask = None if present.all() else sent(present, features.device)
    return features[sent(kept[places], features.device)], mask


def stack(episodes: Iterable[Batch]) -> Iterator[Batch]:
    """Join neighbours of the same shape."""
    for _, alike in groupby(episodes, _shape):
        fields = zip(*alike, strict=True)
        yield Batch._make(None if own[0] is None else torch.stack(own) for own in fields)


def _shape(episode: Batch) -> list[tuple[int, ...]]:
    return [() if part is None else tuple(part.shape) for part in episode]


class _Unbounded(Dataset):
    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks

    def __getitem__(self, index: int) -> Any:
        return self.tasks._episode(index)

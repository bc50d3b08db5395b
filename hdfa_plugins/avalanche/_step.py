"""One training step: exemplars in the batch, HDFA's loss terms, and its own optimiser."""

from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.nn.utils import get_total_norm

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins._support.torch_internals import step_unless, stored_values, zero_unless
from hdfa_plugins.avalanche._attachment import Attachment, BatchFeatures
from hdfa_plugins.avalanche._feeding import flat, joined
from hdfa_plugins.continual.backbone import FeatureHook
from hdfa_plugins.continual.rehearsal import Distilled
from hdfa_plugins.continual.samples import spread_over
from hdfa_plugins.continual.targets import IGNORED


class Faults:
    """On a CPU, `note` raises at once. Elsewhere `check` does, and `shield` serves until then."""

    def __init__(self) -> None:
        # For each list of names: 0 where a value has always been finite, and else 1 / (1 + the
        # step at which it first was not).
        self._first: dict[tuple[str, ...], Tensor] = {}

    def note(self, step: int, names: tuple[str, ...], values: Tensor) -> None:
        now = (0 * values.detach().float()).nan_to_num(1 / (1 + step))
        self._first[names] = now.maximum(self._first.get(names, now))
        if now.is_cpu:
            self.check()

    def shield(self, parameters: Iterable[Tensor]) -> None:
        """Take away their gradients, if there has been a fault."""
        if self._first:
            gradients = (stored_values(p.grad) for p in parameters if p.grad is not None)
            zero_unless(torch.cat(list(self._first.values())).amax() == 0, gradients)

    def check(self) -> None:
        first, self._first = self._first, {}
        marks = torch.cat(list(first.values())).tolist() if first else [0]
        if (mark := max(marks)) > 0:
            name, step = [*chain(*first)][marks.index(mark)], 1 / mark - 1
            if name == "features":
                raise ValueError(
                    f"The features that enter the head hold NaN or infinity at step {step:.0f}. "
                    "Check the inputs, or lower the learning rate."
                )
            raise FloatingPointError(
                f"The {name} loss is not finite at step {step:.0f}. No weight has been updated "
                "with it. Lower the learning rate."
            )


class OwnWeights:
    """Steps them as `GradScaler` steps the user's: unscaled, and not at all after an overflow.

    The strategy's scaler is out of the plugin's sight. So the scale is measured, as the gradient
    that reaches the plugin's share of the loss.
    """

    def __init__(self, parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> None:
        self.parameters, self._optimizer = parameters, optimizer
        self._scale = parameters[0].new_ones(())
        self._largest_of_network = parameters[0].new_zeros(())

    def watch(self, loss: Tensor) -> None:
        """Note by how much the coming backward pass scales `loss`."""
        if loss.requires_grad:
            loss.register_hook(self._note_scale)

    def _note_scale(self, gradient: Tensor) -> None:
        self._scale = gradient.detach()

    def note_overflow(self, network: Iterable[Tensor]) -> None:
        """Look at the `network`'s gradients, before they are clipped or cleared."""
        gradients = [stored_values(p.grad) for p in network if p.grad is not None]
        self._largest_of_network = _largest(gradients).to(self._scale)

    def step(self) -> None:
        if gradients := [p.grad for p in self.parameters if p.grad is not None]:
            distributed.average(gradients)
            for gradient in gradients:
                gradient /= self._scale
            largest = _largest(gradients) + self._largest_of_network
            step_unless(self._optimizer, ~largest.isfinite())
            self._optimizer.zero_grad()


def _largest(gradients: list[Tensor]) -> Tensor:
    return get_total_norm([gradient for gradient in gradients if gradient.numel()], torch.inf)


# Reading a batch's labels waits for a GPU. So many batches therefore decide, for the whole
# experience, whether the strategy replays old classes and whether there are virtual ones.
_LOOKS = 8


class Stepper:
    """Lives for one experience."""

    def __init__(self, state: Attachment, arriving: int) -> None:
        self.state, self.rehearsal = state, state.rehearsal(arriving)
        self.device = state.feed.device
        self._own = self._own_weights()
        # Avalanche has no public name for the loss function.
        criterion = getattr(state.feed.strategy, "_criterion", None)
        self.rehearsal.targets.ignore_index = getattr(criterion, "ignore_index", IGNORED)
        self.acted = self.updated = self._replayed = False
        self.faults, self._steps = Faults(), 0
        self._norms, self._held = state.standing_norms(), list[nn.Module]()

    def follow_growth(self) -> None:
        """Weights are a new parameter when real or virtual classes have arrived."""
        if list(map(id, self.rehearsal.parameters())) != list(map(id, self._own.parameters)):
            self._own = self._own_weights()

    def _own_weights(self) -> OwnWeights:
        parameters = self.rehearsal.parameters()
        return OwnWeights(parameters, self.rehearsal.optimizer(parameters))

    def hold_norms(self) -> None:
        """Avalanche puts the whole model in train mode, where frozen batch norms go on learning."""
        self._held += [norm for norm in self._norms if norm.training]
        for norm in self._held:
            norm.training = False

    def release_norms(self) -> None:
        while self._held:
            self._held.pop().training = True

    @property
    def has_virtual_classes(self) -> bool:
        return len(self.rehearsal.targets.weight) > 0

    @property
    def replays(self) -> bool:
        return bool(self.state.own and self.state.exemplars and self.state.sliceable)

    def with_exemplars(self, strategy: Any, collated: Any) -> Any:
        """Replay the plugin's own exemplars as Replay does: as many again as the batch holds."""
        both = joined(collated, self._draw(strategy, len(next(iter(leaves(collated).values())))))
        self._replayed = both is not None
        return collated if both is None else both

    def add_losses(self, strategy: Any, in_hand: BatchFeatures) -> tuple[tuple[str, ...], Tensor]:
        """Add the weighted terms to `strategy.loss`, and return their names and plain values."""
        state, settings, rehearsal = self.state, self.state.settings, self.rehearsal
        labels, features, virtual = strategy.mb_y, in_hand.features().joined, in_hand.virtual()
        if labels.shape[:1] != features.shape[:1] or labels.ndim > 1 + labels.is_floating_point():
            raise ValueError(
                "HDFAPlugin needs one feature a sample, and one class id or one row of class "
                f"probabilities. The features have shape {tuple(features.shape)} and the labels "
                f"{tuple(labels.shape)}."
            )
        parts = [(strategy.mbatch, features, labels.to(features.device))]
        ids = _ids(parts[0][2])
        if state.owned and (ids.is_cpu or self._steps < _LOOKS):
            logits = leaves(strategy.mb_output).get(state.logits, ids[:0])
            rehearsal.targets.make_room(ids, logits.shape[-1])
            self.follow_growth()
        if self._exemplars_are_apart(ids):
            parts.append(self._replay_apart(strategy))
        if virtual is not None:
            parts.append(self._with_room_for(*virtual))
        real = len(parts) - (virtual is not None)
        every_label = [own for *_, own in parts]
        features = flat(torch.cat([own for _, own, _ in parts]) if parts[1:] else features)
        classified = every_label if state.owned or virtual or (parts[1:] and not state.own) else []
        distilled = None
        if state.previous is not None and features.requires_grad and settings.distillation_weight:
            distilled = self._distilled(in_hand, parts[:real])

        step, seed = strategy.clock.train_iterations, step_seed(strategy, settings.seed)
        sums = [x.detach().sum(dtype=torch.float32) for x in (features, strategy.loss)]
        self.faults.note(step, ("features", "strategy's own"), torch.stack(sums))
        names, values = rehearsal.losses(step, seed, features, classified, distilled)
        if names:
            self.faults.note(step, tuple(names), values[1:])
            self._own.watch(total := values[0])
            strategy.loss = strategy.loss + total
        self.acted, self._steps = True, self._steps + 1
        return tuple(names), values.detach()[1:]

    def check_gradients(self, strategy: Any) -> None:
        self.faults.shield([*strategy.model.parameters(), *self._own.parameters])
        self._own.note_overflow(strategy.model.parameters())

    def update(self) -> None:
        """Step the plugin's own weights."""
        self._own.step()
        self.rehearsal.constrain()
        self.updated = self.acted

    def _with_room_for(self, features: Tensor, labels: Tensor) -> tuple[None, Tensor, Tensor]:
        """Virtual samples as a part of the step. They are classified, and not distilled."""
        if labels.is_cpu or self._steps < _LOOKS:
            # Room to spare, for the labels that later batches bring.
            self.rehearsal.targets.make_room(labels, 2 * int(labels.max()))
            self.follow_growth()
        return None, features, labels

    def _exemplars_are_apart(self, labels: Tensor) -> bool:
        """Padded batches cannot be joined, and ER_ACE and AGEM keep their buffer to one side."""
        state, known = self.state, self.state.trainer.statistics.classes
        if self._replayed or not (len(known) and state.exemplars):
            return False
        if state.own is not None:
            return True
        if self._steps < _LOOKS:
            self._replayed = bool(torch.isin(labels, known).any())
        return not self._replayed

    def _replay_apart(self, strategy: Any) -> tuple[Any, Tensor, Tensor]:
        """A pass of their own. The plugin's exemplars also enter the strategy's loss."""
        state, given = self.state, strategy.mb_y
        batch = state.feed.ready(self._draw(strategy, len(given)))
        labels = state.feed.labels(batch)
        if state.own is None:
            return batch, state.feed.features(state.network, batch).joined, labels
        with state.feed.holding(batch, state.network):
            if given.ndim == 2:  # The user's criterion may take nothing but probabilities.
                soft = one_hot(labels, given.shape[1]).to(given)
                places = [path for path, leaf in leaves(batch).items() if leaf is strategy.mb_y]
                strategy.mbatch = with_leaves(batch, dict.fromkeys(places, soft))
            hook = FeatureHook(state.network, state.heads, state.layers)
            try:
                strategy.mb_output = strategy.forward()
            finally:
                features = hook.close()
            strategy.loss = strategy.loss + strategy.criterion()
        assert features is not None
        return batch, features.joined, labels

    def _distilled(
        self, in_hand: BatchFeatures, parts: list[tuple[Any, Tensor, Tensor]]
    ) -> Distilled:
        """Of the step's `parts`, each a batch with its features and labels."""
        starts, found = accumulate((len(labels) for *_, labels in parts), initial=0), []
        for (batch, _, labels), start in [*zip(parts, starts, strict=False)][
            self.rehearsal.distilled_batches
        ]:
            rows, counted = self.rehearsal.distilled_rows(_ids(labels))
            if not start and self.state.shows_previous:  # Then one pass serves the user too.
                previous = in_hand.previous().joined[rows]
            else:
                previous = self._previous(batch, rows, len(labels))
            found.append(Distilled(rows + start if start else rows, previous, counted))
        if not found[1:]:
            return found[0]
        fields = zip(*found, strict=True)
        return Distilled._make(None if own[0] is None else torch.cat(own) for own in fields)

    @torch.no_grad()
    def _previous(self, batch: Any, rows: Tensor, count: int) -> Tensor:
        """The previous network's features, of those `rows` of a batch of `count` samples."""
        state = self.state
        assert state.previous is not None
        if not state.sliceable or len(rows) == count:
            return state.feed.features(state.previous, batch).joined[rows]
        # A plugin that adds samples to a batch may leave its task labels as they were.
        whole = {path: leaf for path, leaf in leaves(batch).items() if len(leaf) == count}
        some = {path: leaf[rows.to(leaf.device)] for path, leaf in whole.items()}
        return state.feed.features(state.previous, with_leaves(batch, some)).joined

    def _draw(self, strategy: Any, count: int) -> Any:
        exemplars = self.state.exemplars
        with seeded(step_seed(strategy, self.state.settings.seed)):
            return exemplars.batch(spread_over(len(exemplars), count), augmented=True)


def step_seed(strategy: Any, seed: int) -> int:
    """Randomness comes from the clock, so there is no generator to save or to disturb."""
    return hash((seed, strategy.clock.train_iterations, distributed.rank())) % 2**31


def _ids(labels: Tensor) -> Tensor:
    return labels if labels.ndim == 1 else labels.argmax(1)

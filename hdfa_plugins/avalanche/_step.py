"""One training step: exemplars in the batch, HDFA's loss terms, and its own optimiser."""

from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.avalanche._attachment import Attachment
from hdfa_plugins.avalanche._feeding import checked, joined
from hdfa_plugins.tasks.incremental.predictor import Tap
from hdfa_plugins.tasks.incremental.samples import spread_over


class Stepper:
    """Lives for one experience."""

    def __init__(self, state: Attachment, arriving: int) -> None:
        self.state, self.rehearsal = state, state.rehearsal(arriving)
        self.device = state.feed.device
        self.features: Tensor | None = None
        self._parameters: list[Tensor] = []
        self._acted = self._replayed = False

    def follow_growth(self) -> None:
        """The classifier's weights are a new parameter when classes have arrived."""
        parameters = self.rehearsal.parameters()
        if [id(p) for p in parameters] != [id(p) for p in self._parameters]:
            self._parameters = parameters
            self._optimizer = self.rehearsal.optimizer(parameters)

    def add_exemplars(self, strategy: Any) -> None:
        """Replay the plugin's own exemplars as Replay does: as many again as the batch holds."""
        state, self._replayed = self.state, False
        if state.own and state.exemplars and state.sliceable and not state.feed.editors:
            both = joined(strategy.mbatch, self._draw(strategy))
            if both is not None:
                strategy.mbatch, self._replayed = both, True

    def add_losses(self, strategy: Any) -> dict[str, float]:
        """Add the weighted terms to `strategy.loss`, and return them unweighted."""
        state, settings, rehearsal = self.state, self.state.settings, self.rehearsal
        labels, features, self.features = strategy.mb_y, self.features, None
        if features is None:
            return {}
        if labels.shape != features.shape[:1]:
            raise ValueError(
                f"HDFAPlugin needs one feature and one class id a sample, but the features have "
                f"shape {tuple(features.shape)} and the labels {tuple(labels.shape)}."
            )
        parts = [(strategy.mbatch, features, labels.to(features.device))]
        if self._exemplars_are_apart(parts[0][2]):
            parts.append(self._replay_apart(strategy))
        batches, own_features, own_labels = zip(*parts, strict=True)
        features = rehearsal.take(checked(torch.cat(own_features)))

        terms = {}
        if state.owned or (parts[1:] and not state.own):
            terms["cross_entropy"] = rehearsal.cross_entropy(features, torch.cat(own_labels).long())
        with seeded(self._seed(strategy), state.feed.device):
            if (augmentation := rehearsal.augmentation()) is not None:
                terms["augmentation"] = augmentation
        if state.previous is not None and features.requires_grad and settings.distillation_weight:
            pieces = zip(
                batches, features.split(list(map(len, own_labels))), own_labels, strict=True
            )
            pairs = [self._with_previous(*p) for p in list(pieces)[rehearsal.distilled_batches]]
            terms["distillation"] = rehearsal.distillation(
                *map(torch.cat, zip(*pairs, strict=True))
            )

        named = {"strategy's own": strategy.loss.sum()} | terms
        values = torch.stack([term.detach().float() for term in named.values()]).cpu()
        for name, finite in zip(named, values.isfinite(), strict=True):
            if not finite:
                raise FloatingPointError(
                    f"The {name} loss is not finite at step {strategy.clock.train_iterations}. "
                    "No weight has been updated with it. Lower the learning rate."
                )
        weights = rehearsal.weights()
        strategy.loss = strategy.loss + sum(weights[name] * term for name, term in terms.items())
        self._acted = True
        return dict(zip(terms, values[1:].tolist(), strict=True))

    def update(self) -> bool:
        """Step the plugin's own weights; True if its losses were in this step."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if gradients:
            distributed.average(gradients)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.rehearsal.constrain()
        acted, self._acted = self._acted, False
        return acted

    def _exemplars_are_apart(self, labels: Tensor) -> bool:
        """Padded batches cannot be joined, and ER_ACE and AGEM keep their buffer to one side."""
        state, known = self.state, self.state.trainer.statistics.classes
        if self._replayed or not (len(known) and state.exemplars):
            return False
        return state.own is not None or not torch.isin(labels, known).any()

    def _replay_apart(self, strategy: Any) -> tuple[Any, Tensor, Tensor]:
        """A pass of their own. The plugin's exemplars also enter the strategy's loss."""
        state, batch = self.state, self._draw(strategy)
        labels = state.feed.labels(batch)
        if state.own is None:
            return batch, state.feed.features(state.network, batch), labels
        with state.feed.holding(batch, state.network):
            tap = Tap(state.network, state.heads)
            try:
                strategy.mb_output = strategy.forward()
            finally:
                features = tap.close()
            strategy.loss = strategy.loss + strategy.criterion()
        assert features is not None
        return batch, features, labels

    def _with_previous(self, batch: Any, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The present and the previous network's features, of the samples that are distilled."""
        state = self.state
        assert state.previous is not None
        if state.sliceable:
            rows = self.rehearsal.distilled_rows(labels)
            some = {path: leaf[rows].contiguous() for path, leaf in leaves(batch).items()}
            batch, features = with_leaves(batch, some), features[rows]
        with torch.no_grad():
            return features, state.feed.features(state.previous, batch)

    def _draw(self, strategy: Any) -> Any:
        exemplars = self.state.exemplars
        with seeded(self._seed(strategy)):
            rows = spread_over(len(exemplars), len(strategy.mb_y))
            return self.state.feed.ready(exemplars.batch(rows, augmented=True))

    def _seed(self, strategy: Any) -> int:
        """Randomness comes from the clock, so there is no generator to save or to disturb."""
        keys = self.state.settings.seed, strategy.clock.train_iterations, distributed.rank()
        return hash(keys) % 2**31

"""One training step: exemplars in the batch, HDFA's loss terms, and its own optimiser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche._consolidation import check_features
from hdfa_plugins.avalanche._samples import collate, spread_over
from hdfa_plugins.avalanche._state import State
from hdfa_plugins.tasks.incremental.predictor import features_of
from hdfa_plugins.tasks.incremental.rehearsal import Rehearsal

_LEARNING_RATE = 3e-3


class Stepper:
    """Lives for one experience."""

    def __init__(self, state: State) -> None:
        self.state, self.rehearsal = state, Rehearsal(state.model)
        self.features: Tensor | None = None
        self._parameters: list[Tensor] = []
        self._acted = False

    def follow_growth(self) -> None:
        """Optimise the synthetic weights, and the classifier unless it is in the user's model."""
        parameters = [
            self.rehearsal.synthetic,
            *(self.state.classifier.parameters() if self.state.owned else ()),
        ]
        if [id(p) for p in parameters] != [id(p) for p in self._parameters]:
            self._parameters = list(parameters)
            self._optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)

    def add_exemplars(self, strategy: Any) -> None:
        """Replay the plugin's own exemplars as Replay does: as many again as the batch holds."""
        if self.state.own is not None and len(self.state.exemplars):
            parts = zip(strategy.mbatch, self._draw(strategy), strict=False)
            strategy.mbatch = [torch.cat(pair) for pair in parts]

    def add_losses(self, strategy: Any) -> dict[str, float]:
        """Add the weighted terms to `strategy.loss`, and return them unweighted."""
        state, settings = self.state, self.state.settings
        x, labels, features, self.features = strategy.mb_x, strategy.mb_y, self.features, None
        if features is None:
            return {}
        if labels.shape != features.shape[:1]:
            raise ValueError(
                f"HDFAPlugin needs one feature and one class id a sample, but the features have "
                f"shape {tuple(features.shape)} and the labels {tuple(labels.shape)}."
            )
        known = state.model.statistics.classes
        # Strategies such as ER_ACE and AGEM keep their buffer out of the main batch.
        apart = len(known) and len(state.exemplars) and not torch.isin(labels, known).any()
        if apart:
            old_x, old_labels, *_ = self._draw(strategy)
            features = torch.cat([features, state.features(old_x)])
            x, labels = torch.cat([x, old_x]), torch.cat([labels, old_labels])
        check_features(features)

        terms: dict[str, tuple[float, Tensor]] = {}
        if state.owned or apart:
            terms["cross_entropy"] = 1.0, self.rehearsal.cross_entropy(features, labels)
        if settings.augmentation_weight:
            with seeded(self._seed(strategy), state.device):
                augmentation = self.rehearsal.augmentation()
            if augmentation is not None:
                terms["augmentation"] = settings.augmentation_weight, augmentation
        if state.previous is not None and features.requires_grad and settings.distillation_weight:
            with torch.no_grad():
                previous = features_of(state.previous, state.heads, x)
            terms["distillation"] = (
                settings.distillation_weight,
                self.rehearsal.distillation(features, previous),
            )

        for name, (_, value) in {"strategy's own": (1.0, strategy.loss), **terms}.items():
            if not value.isfinite().all():
                raise FloatingPointError(
                    f"The {name} loss is not finite at step {strategy.clock.train_iterations}. "
                    "No weight has been updated with it. Lower the learning rate."
                )
        total = sum(weight * value for weight, value in terms.values())
        strategy.loss = strategy.loss + (self.rehearsal.gentleness() if state.owned else 1) * total
        self._acted = True
        return {name: value.item() for name, (_, value) in terms.items()}

    def update(self) -> bool:
        """Step the plugin's own weights; True if its losses were in this step."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        if gradients:
            distributed.average(gradients)
            self._optimizer.step()
            self._optimizer.zero_grad()
        acted, self._acted = self._acted, False
        return acted

    def _draw(self, strategy: Any) -> Sequence[Tensor]:
        exemplars = self.state.exemplars
        with seeded(self._seed(strategy)):
            batch = collate(exemplars, spread_over(len(exemplars), len(strategy.mb_y)))
        return [part.to(self.state.device) for part in batch]

    def _seed(self, strategy: Any) -> int:
        """Randomness comes from the clock, so there is no generator to save or to disturb."""
        return (
            hash((self.state.settings.seed, strategy.clock.train_iterations, distributed.rank()))
            % 2**31
        )

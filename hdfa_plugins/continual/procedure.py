"""The plugin's procedure: what happens before and after a network trains on an experience."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.continual.backbone import (
    features_can_move,
    frozen_copy,
    frozen_norms,
    has_learned,
    head_of,
    same_features,
)
from hdfa_plugins.continual.consolidation import drift_samples, first_features, follow_drift, gather
from hdfa_plugins.continual.ensemble import Anchor, Drift, Ensemble
from hdfa_plugins.continual.held_out import check_and_learn, dilute_temperature
from hdfa_plugins.continual.pretrained import classifies_well
from hdfa_plugins.continual.rehearsal import Rehearsal
from hdfa_plugins.continual.samples import (
    NO_SAMPLES,
    Feed,
    OwnExemplars,
    Samples,
    spread_over,
)
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.sampling import sample
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.unknown import scored, scorer_of

_WARM_START_SAMPLES = 1024  # of an experience, to which its first weights are fitted


class Experience(NamedTuple):
    data: Samples
    held_out: Sequence[int] = ()  # the rows that the network has not trained on
    # If no step has trained its classes' weights, they are fitted in any case.
    trained: bool = True
    # With virtual classes, a label in training need not have meant its class. All are then fitted.
    relabelled: bool = False


class Continual:
    """Our default procedure: all weights are refitted to the classes after each experience.

    It keeps the classes, the exemplars, and two earlier copies of the network.

    `trainer` reads the present network's features, and its weights train with the network. `first`
    is the network as it came, if that classifies well, or else after the first experience. Once
    the network has left that, `anchor` answers beside the trainer.
    """

    def __init__(
        self,
        feed: Feed,
        network: nn.Module,
        heads: tuple[str, ...],
        example: Tensor,
        settings: Settings,
    ) -> None:
        self.feed, self.network, self.heads = feed, network, heads
        layer = head_of(network, heads[0])
        self.owned = not isinstance(layer, HyperbolicClassifier)
        if not isinstance(layer, HyperbolicClassifier):
            dtype = torch.promote_types(example.dtype, torch.float32)
            layer = HyperbolicClassifier(example.shape[1]).to(feed.device, dtype).eval()
        self.settings = _agree(layer, settings)
        self.trainer, self.exemplars = Model(layer, self.settings), NO_SAMPLES
        self.own: OwnExemplars | None = None  # where the strategy has no buffer that serves
        self.anchor: Anchor | None = None
        self.previous: nn.Module | None = None
        self.first = frozen_copy(network) if self._keeps_first and self.moves else None
        self.finished: Ensemble | None = None  # what was known as the experience in hand began
        self._to_review: tuple[dict[str, Any], Experience] | None = None

    @property
    def classifier(self) -> HyperbolicClassifier:
        return self.trainer.classifier

    @property
    def known(self) -> Ensemble:
        return Ensemble(self.trainer, self.anchor)

    @property
    def training(self) -> bool:
        """From an experience's start to its end, which an error or an interrupt keeps it from."""
        return self.finished is not None

    @property
    def moves(self) -> bool:
        return features_can_move(self.network, self.heads)

    def standing_norms(self) -> list[nn.Module]:
        """Frozen batch norms. One that has learned nothing may do so in the first experience."""
        later, norms = len(self.trainer.statistics), frozen_norms(self.network, self.heads)
        return [norm for norm in norms if later or has_learned(norm)]

    def follow_device(self) -> None:
        """Go where the network is now."""
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        self.feed.device = self.feed.device if tensor is None else tensor.device
        earlier = self.finished.models if self.finished else []
        for part in (*self.known.models, *earlier, self.first, self.previous):
            if part is not None:
                part.to(self.feed.device)

    def keep_finished(self) -> None:
        """Set aside what the finished experiences have taught, before a new one changes it."""
        self.finished = self.finished or Ensemble(self.trainer.fork(), self.anchor)

    def begin(self, data: Samples | None, remembered: Samples | None) -> None:
        """Start an experience. The densities go, as they know nothing of its classes.

        `remembered` is the strategy's buffer, if it has one that serves.
        """
        if remembered is None:
            self.own = self.own or OwnExemplars(self.settings.exemplars)
        self.exemplars = self.own.samples if self.own else remembered or NO_SAMPLES
        if data is not None and self.previous is not None:
            self._warm_start(data)
        self.classifier.fit.forget()

    def start_classes(self, data: Samples, ids: list[int]) -> None:
        """Give the new classes `ids` their first weights. Here, `begin` does that for all."""

    def rehearsal(self, arriving: int) -> Rehearsal:
        return Rehearsal(self.trainer, self.owned, arriving, self._earlier_basis)

    def finish(self, experience: Experience) -> None:
        """Take in the experience's data. If that fails, nothing here has changed."""
        distributed.broadcast(self.network.buffers())
        before, own = dict(vars(self)), copy.copy(self.own)
        model, anchor = known = self.consolidated(experience, own, final=True)
        for part in known.models:
            distributed.broadcast(part.state_dict().values())
        if not self.owned:
            self.classifier.load_state_dict(model.classifier.state_dict())
            model.classifier = self.classifier
        previous = self._copy_of_network()  # It is slow, and nothing below may be left half done.
        self.trainer, self.anchor, self.own, self.finished = model, anchor, own, None
        self.exemplars, self._to_review = NO_SAMPLES, (before, experience)
        self._remember(previous)

    def review(self, last: bool) -> None:
        """Finish again, if another plugin has since put other weights into the network."""
        if self._to_review and self._has_left(self.previous):
            before, experience = self._to_review
            vars(self).update(before)
            self.finish(experience)
        self._to_review = None if last else self._to_review

    def consolidated(
        self, experience: Experience, own: OwnExemplars | None = None, final: bool = False
    ) -> Ensemble:
        """A copy that has taken in the data, of which `own` keeps some; `final` may meta-train."""
        (data, held_out, trained, relabelled), feed, network = experience, self.feed, self.network
        fitted = data.subset(sorted(set(range(len(data))) - set(held_out))) if held_out else data
        assert data.labels is not None
        untrained = data.labels[: 0 if trained else None].to(feed.device)
        untrained = self.classifier.classes if relabelled else untrained
        model, anchor = self.trainer.fork(), self.anchor or self._new_anchor(data)
        no_exemplars = self.own is not None and not self.settings.exemplars
        with self._repeatable():
            if self.previous is not None and self._has_left(self.previous):
                sources = self.exemplars, data, len(model.statistics)
                drift = self._follow(model, *drift_samples(feed, self.previous, network, *sources))
                anchor = anchor and anchor.after_drift(drift)
            anchor = anchor and anchor._replace(
                model=anchor.model.fork(), without_exemplars=no_exemplars
            )
            known = Ensemble(model, anchor)
            for part, reader in zip(known.models, known.networks(network), strict=True):
                if not part.classifier.settled:
                    self._settle(part, first_features(feed, reader, data), part is model)
                gather(part, feed, reader, fitted, own if part is model else None, meta=final)
                self._refit(part, untrained)
            if held_out:
                known = check_and_learn(known, feed, network, data.subset(held_out))
                for part in known.models:
                    part.refit(basis=part.basis)  # So few samples hardly turn the axes.
            else:
                dilute_temperature(known, data.labels.to(feed.device))
            if no_exemplars:
                _forget_samples(known)
        return known

    def sample(self, draws: int, seed: int) -> tuple[Tensor, Tensor]:
        """Of the classes of the finished experiences."""
        with seeded(seed, self.feed.device):
            features = sample(self.trainer, draws).flatten(0, 1)
        return features, self.trainer.statistics.classes.sort().values.repeat_interleave(draws)

    def remember_network(self) -> None:
        self._remember(self._copy_of_network())

    def _warm_start(self, data: Samples) -> None:
        """Weights that start out fitted spare the backbone the first steps' large gradients."""
        classifier, fitted = self.classifier, self.trainer.fork()
        with self._repeatable():
            some = data.subset(spread_over(len(data), _WARM_START_SAMPLES))
            gather(fitted, self.feed, self.network, some)
            fitted.refit(basis=self._earlier_basis)
        classifier.transform.load_state_dict(fitted.classifier.transform.state_dict())
        classifier.geometry = fitted.classifier.geometry
        classifier.weight.data = fitted.classifier.weight.data

    def _settle(self, model: Model, features: Tensor, is_trainer: bool) -> None:
        """Fit the model's transform to its first features, for good."""
        nonlinear, soft = not model.estimator.in_ball, is_trainer and self.moves
        model.classifier.transform.fit(features, None, nonlinear, soft)
        model.settle(features)

    def _follow(self, model: Model, before: Tensor, after: Tensor, labels: Tensor) -> Drift:
        return follow_drift(model, before, after, labels)

    def _refit(self, model: Model, untrained: Tensor) -> None:
        """`untrained` are the ids whose weights no training step has set."""
        model.refit()

    def _copy_of_network(self) -> nn.Module | None:
        return frozen_copy(self.network) if self.first is not None or self.moves else None

    def _remember(self, previous: nn.Module | None) -> None:
        self.previous = previous
        if self._keeps_first and self.anchor is None:
            self.first = previous

    def _new_anchor(self, data: Samples) -> Anchor | None:
        """The first network with its model, once the present network has left it."""
        if self.first is None or not self._has_left(self.first):
            return None
        anchor = Anchor(self.first, self.trainer.fork())
        if len(self.trainer.statistics):
            return anchor
        with self._repeatable():
            worth = classifies_well(self.feed, self.first, self.heads, data, self.network)
        return anchor if distributed.gather(worth)[0] else None

    def _has_left(self, earlier: nn.Module | None) -> bool:
        return earlier is not None and not same_features(earlier, self.network, self.heads)

    @property
    def _earlier_basis(self) -> Tensor | None:
        return self.finished.model.basis if self.finished else None

    @property
    def _keeps_first(self) -> bool:
        """A layer of the user's network answers by itself."""
        return self.settings.keep_first and self.owned

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        with seeded(self.settings.seed, self.feed.device), full_precision(self.feed.device):
            yield


def _forget_samples(known: Ensemble) -> None:
    """Drop the calibration samples. Those of the model that sets the threshold leave scores."""
    known.models[-1].statistics = scored(scorer_of(known.models[-1]))
    known.model.statistics.drop_calibration_samples()


def _agree(layer: HyperbolicClassifier, settings: Settings) -> Settings:
    """Give the layer and the settings one geometry. What was set on the layer comes first."""
    default = HyperbolicClassifier(1).to(layer.geometry)
    chosen: dict[str, Any] = {
        name: getattr(layer, name)
        for name in ("curvature", "scale", "readout")
        if getattr(layer, name) != getattr(default, name)
    }
    settings = replace(settings, **chosen)
    layer.geometry = layer.geometry.new_tensor([-settings.curvature, settings.scale])
    layer.readout = settings.readout
    return settings

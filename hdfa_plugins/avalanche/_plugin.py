"""The plugin's callbacks."""

import traceback
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor, nn

from hdfa_plugins._support.messages import require_few_classes
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.avalanche._attachment import Attachment, BatchFeatures, PaperAttachment
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._samples import Withholding, fed_samples, own_collation, shared_buffer
from hdfa_plugins.avalanche._step import Stepper, step_seed
from hdfa_plugins.avalanche._strategy import (
    BeforeTheLoader,
    EditedLoader,
    EvaluationGuard,
    check_strategy,
)
from hdfa_plugins.avalanche._virtual import VirtualClasses, checked_virtual_classes
from hdfa_plugins.continual.ensemble import Ensemble
from hdfa_plugins.continual.predictor import Predictor
from hdfa_plugins.continual.procedure import Experience
from hdfa_plugins.continual.samples import Samples
from hdfa_plugins.core.head import widened
from hdfa_plugins.core.settings import Settings, refuse_unused
from hdfa_plugins.layers.search import Wanted, checked_layers

# An online stream's sub-experiences are gathered into experiences of this many samples.
_ONLINE_SAMPLES = 1000


class HDFAPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Adds HDFA to a strategy: `plugins=[HDFAPlugin()]`.

    The feature is the input of the layer that makes the model's logits, or of the submodule
    that `head` names, with some earlier `layers` beside it.

    Avalanche's metrics see HDFA's predictions. `model(x)` does not give them, unless the model
    ends in a `HyperbolicClassifier`; `predictor()` does.

    - In evaluation, `mb_output` holds log-probabilities. A class not yet seen gets slightly less
      than any other, so the loss stays meaningful. Evaluating never changes later training. At the
      end of an epoch it refits a copy of the classifier, which costs a pass over the experience.
    - The plugin's exemplars are copies, chosen so that their mean is the class's. They join the
      strategy's batch, with its training transforms. Where those cannot be parted from the data
      set, eight augmented versions are kept.
    - A label that occurs only in training batches is a virtual class. On a GPU, the first must come
      within eight batches of an experience's start. Negative labels and the criterion's
      `ignore_index` have no loss.
    - An online stream's sub-experiences are gathered into experiences of 1,000 samples.
    - Frozen batch normalisation is held still in each step, unless it follows a layer that trains.
    - If another plugin restores earlier weights, as early stopping does, the classes are summarised
      again. The plugin's state follows the network from device to device.
    - Under `DistributedDataParallel`, a `HyperbolicClassifier` needs its final `num_classes` from
      the start.

    Args:
        settings: `Settings()` if left out.
        head: The name of the submodule whose input is the feature. Found if left out.
        layers: The names of submodules whose pooled outputs join the feature. "auto" finds two of
            the model's last stages, and [] reads the head's input alone.
        virtual_classes: "rotations" also trains on rotated images, as classes that are never
            predicted. It acts in every experience, or in the first alone with `Settings.paper()`.
            A function (x, y) -> (x, y) makes other such samples from each batch of the first
            experience, and gives them ids that no real class of that experience has.
        **changes: Single fields of `settings`.

    Example:
        >>> from avalanche.training import Naive
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[HDFAPlugin(exemplars=5)])
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        head: str | None = None,
        layers: Wanted = "auto",
        virtual_classes: VirtualClasses = None,
        **changes: Any,
    ) -> None:
        super().__init__()
        self._layers = checked_layers(layers)
        self._virtual_classes = checked_virtual_classes(virtual_classes)
        self.settings, self._head = replace(settings or Settings(), **changes), head
        self._state: Attachment | None = None
        self._stepper: Stepper | None = None
        self._withholding: Withholding | None = None
        self._experience: Experience | None = None  # the one in hand
        self._pending: list[Samples] = []  # of an online stream
        self._seen: set[int] = set()
        # By the terms' names: their sums since they were published, and the steps in those.
        self._terms: dict[tuple[str, ...], tuple[Tensor, int]] = {}
        self._watched: BatchFeatures | None = None
        self._guard: EvaluationGuard | None = None
        self._scorer: tuple[nn.Module, Ensemble] | None = None  # during an evaluation
        self._iterations, self._epoch_ended = 0, False
        refuse_unused(self.settings, "plugin", changes)

    def predictor(self) -> Predictor:
        """A copy of the model with HDFA's classifier, in eval mode: inputs to logits.

        It takes the model's own arguments, and also has `unknown_score` and `is_unknown`. After an
        interrupted experience, it answers as at the end of the last finished one.
        """
        state = self._trained()
        return Predictor._of(state.heads, state.layers, *self._answering())

    @property
    def layers(self) -> list[str]:
        """The submodules that are read beside the head's input. Training finds those of "auto"."""
        if self._state is None:
            return [] if self._layers == "auto" else list(self._layers)
        return [layer.name for layer in self._state.layers]

    @property
    def features(self) -> Tensor:
        """(N, d): what entered the head for the batch in training, with its gradient."""
        return self._in_hand().features().last

    @property
    def previous_features(self) -> Tensor | None:
        """(N, d): the same from the network as the last experience left it; None in the first."""
        return self._in_hand().previous_features()

    def sample(self, draws: int, *, seed: int | None = None) -> tuple[Tensor, Tensor]:
        """`draws` augmented features of each finished experience's classes, and their class ids.

        They lie where the network's features did when the last experience ended. Without a
        `seed`, each training step has draws of its own.
        """
        state = self._trained(finished=True)
        state.follow_device()
        seed = step_seed(state.feed.strategy, self.settings.seed) if seed is None else seed
        features, ids = state.sample(draws, seed)
        return features[:, : state.last_width], ids

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        check_strategy(strategy, self)
        self._experience = None  # It may have been interrupted.

    def before_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._review(last=True)
        self._iterations, self._epoch_ended, self._experience = 0, False, None

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        if not _is_online(strategy):
            BeforeTheLoader(strategy, self._withhold)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # By now every plugin has adapted the data, and every head has grown.
        collate = kwargs.get("collate_fn") or own_collation(strategy.dataloader)
        withholding, self._withholding, buffer = self._withholding, None, shared_buffer(strategy)
        adapted, held = (
            withholding.found(strategy) if withholding else (strategy.adapted_dataset, [])
        )
        data, targets, changed = fed_samples(strategy, adapted, buffer is not None, collate)
        if not len(data):
            return
        feeder = Feeder(strategy, torch.device(strategy.device), kwargs.get("num_workers", 0))
        with seeded(self.settings.seed, feeder.device):
            feeder.find_editors(data, self)
            data = feeder.labelled(data, targets)
        assert data.labels is not None
        ids = data.labels.unique().tolist()
        require_few_classes(len(self._seen.union(ids)))
        kind = Attachment if self.settings.refit else PaperAttachment
        state = self._state or kind(feeder, data, self.settings, self._head, self._layers)
        self._state = state
        state.attach(feeder)
        state.keep_finished()
        if not self._pending:
            state.check_width(data)
        state.grow(ids)
        state.start_classes(data, [k for k in ids if k not in self._seen])
        self._seen.update(ids)
        if not self._pending:
            # If a plugin has changed the transforms, the strategy's buffer lacks those changes.
            remembered = None if changed or buffer is None else Samples.of(buffer)
            state.begin(None if _is_online(strategy) else data, remembered)
        if self._stepper is None or not self._pending or self._stepper.device != feeder.device:
            self._stepper = Stepper(state, len(ids))
        self._stepper.follow_growth()
        self._experience, self.settings = Experience(data, held), state.settings

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None and self._stepper.replays:
            EditedLoader(strategy, self._stepper.with_exemplars)

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._iterations, self._epoch_ended = self._iterations + 1, False
        if self._stepper is not None:
            self._stepper.hold_norms()

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        is_first = self._stepper is not None and not len(self._stepper.state.trainer.statistics)
        # Only rotations go on after the first experience. The ids that a user's function gives may
        # belong to later classes. Under the paper's method, later rotations have not been measured.
        goes_on = self._virtual_classes == "rotations" and self.settings.refit
        self._watch(strategy, self._virtual_classes if is_first or goes_on else None)

    def after_forward(self, strategy: Any, **kwargs: Any) -> None:
        if self._watched is not None:
            self._watched.close()

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None and self._watched is not None:
            names, values = self._stepper.add_losses(strategy, self._watched)
            total, count = self._terms.get(names, (0, 0))
            self._terms[names] = values + total, count + 1

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None:
            self._stepper.check_gradients(strategy)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None:
            self._stepper.update()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._watch(None)
        if self._stepper is not None:
            self._stepper.release_norms()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._epoch_ended = True
        self._publish(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        experience, self._experience, stepper = self._experience, None, self._stepper
        if self._state is None or experience is None or stepper is None:
            return
        stepper.faults.check()
        if self._iterations and not stepper.acted:
            raise RuntimeError(
                f"{type(strategy).__name__} trained without the forward and backward callbacks, "
                "so HDFA's losses never acted. Use a strategy that calls them."
            )
        self._pending.append(experience.data)
        if not _is_online(strategy) or sum(map(len, self._pending)) >= _ONLINE_SAMPLES:
            data, self._pending, self._stepper = Samples.join(self._pending), [], None
            self._state.finish(
                Experience(data, experience.held_out, stepper.updated, stepper.has_virtual_classes)
            )
            self._publish(strategy)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        self._review(last=True)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._guard, self._scorer = EvaluationGuard(strategy), None

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        # Only now is the network on the strategy's device.
        if self._state is not None and self._scorer is None:
            _, known = answering = self._answering()
            self._scorer = answering if len(known.model.classifier.classes) else None

    def before_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._watch(strategy)

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        state, own = self._state, strategy.mb_output
        if state is None or self._scorer is None:
            self._watch(None)
            if isinstance(own, Tensor):  # No class is known, so none is favoured.
                strategy.mb_output = own.new_zeros(len(own), _width(own, strategy))
            return
        (network, known), feed = self._scorer, state.feed.of(strategy)
        features = [self._in_hand().features().joined] if network is state.network else []
        self._watch(None)
        for reader in known.networks(network)[len(features) :]:
            features.append(feed.features(reader, strategy.mbatch).joined)
        own, logits = leaves(own)[state.logits], known.scores(features)
        seen = torch.tensor(
            sorted(k for k in self._seen if k < logits.shape[1]), device=logits.device
        )
        logits = logits.index_select(1, seen)
        logits = widened(logits, seen, max(_width(own, strategy), max(self._seen) + 1))
        logits = logits.to(torch.promote_types(own.dtype, torch.float32))
        strategy.mb_output = with_leaves(strategy.mb_output, {state.logits: logits})

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._guard is not None:
            self._guard.restore()
        self._guard = self._scorer = None

    def _trained(self, finished: bool = False) -> Attachment:
        state = self._state
        if state is None or not (len(state.trainer.statistics) or (self._pending and not finished)):
            raise ValueError("HDFAPlugin has not been trained yet. Call strategy.train first.")
        return state

    def _answering(self) -> tuple[nn.Module, Ensemble]:
        """The network and the models that answer now."""
        state, experience = self._state, self._experience
        assert state is not None
        state.follow_device()
        self._review(last=False)
        if state.finished is not None and not (experience and _inside_train(state.feed.strategy)):
            if self._watched is not None:
                self._watched.close()  # An interrupted forward pass leaves its hook behind.
            if not self._pending:
                return (state.network if state.previous is None else state.previous), state.finished
            experience = None
        if experience is not None and self._epoch_ended:  # It may have been the last one.
            data = Samples.join([*self._pending, experience.data])
            return state.network, state.consolidated(experience._replace(data=data))
        if self._pending:
            return state.network, state.consolidated(Experience(Samples.join(self._pending)))
        return state.network, Ensemble(state.trainer) if state.training else state.known

    def _withhold(self, strategy: Any) -> None:
        self._withholding = Withholding(strategy, self.settings)

    def _review(self, last: bool) -> None:
        if self._state is not None:
            self._state.review(last)

    def _watch(self, strategy: Any | None, virtual: VirtualClasses = None) -> None:
        """Watch the strategy's next forward pass, or none."""
        if self._watched is not None:
            self._watched.close()  # A forward pass that raised leaves it open.
        state = self._state
        self._watched = BatchFeatures(state, strategy, virtual) if state and strategy else None

    def _in_hand(self) -> BatchFeatures:
        if self._watched is None:
            raise ValueError(
                "There is no batch in training. Read the features in a plugin's after_forward or "
                "before_backward."
            )
        return self._watched

    def _publish(self, strategy: Any) -> None:
        if self._state is None:
            return
        terms, self._terms = self._terms, {}
        if self._stepper is not None:
            self._stepper.faults.check()
        sums, steps = Counter[str](), Counter[str]()
        for names, (totals, count) in terms.items():
            sums.update(dict(zip(names, totals.tolist(), strict=True)))
            steps.update(dict.fromkeys(names, count))
        values = {name: sums[name] / steps[name] for name in sums}
        for name, value in (values | {"curvature": self._state.classifier.curvature}).items():
            metric = MetricValue(self, f"HDFA/{name}", value, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(metric)


def _width(logits: Tensor, strategy: Any) -> int:
    return max(logits.shape[-1], int(strategy.mb_y.max()) + 1)


def _is_online(strategy: Any) -> bool:
    return isinstance(strategy.experience, OnlineCLExperience)


def _inside_train(strategy: Any) -> bool:
    """Whether the strategy's `train` is among the callers. No callback tells of an interrupt."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "train")
    return any(frame.f_locals.get("self") is strategy for frame in frames)

"""The plugin's callbacks."""

import copy
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.avalanche._attachment import Attachment
from hdfa_plugins.avalanche._compatibility import check_strategy
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._isolation import EvaluationGuard
from hdfa_plugins.avalanche._memory import shared_buffer
from hdfa_plugins.avalanche._samples import fed_samples, own_collation
from hdfa_plugins.avalanche._step import Stepper
from hdfa_plugins.method.classifier import widened
from hdfa_plugins.method.settings import Settings, refuse_idle
from hdfa_plugins.tasks.incremental.continual import Known
from hdfa_plugins.tasks.incremental.predictor import Predictor, Tap
from hdfa_plugins.tasks.incremental.samples import NO_SAMPLES, Samples
from hdfa_plugins.tasks.incremental.unknown import Detector, judge_of, scored

# An online stream's sub-experiences are gathered into experiences of this many samples.
_ONLINE_SAMPLES = 1000


class HDFAPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Adds HDFA to a strategy: `plugins=[HDFAPlugin()]`.

    The feature is the input of the layer that makes the model's logits, or of the submodule
    that `head` names. Keyword arguments change single fields of `settings`.

    Avalanche's metrics see HDFA's predictions. `model(x)` does not give them, unless the model
    ends in a `HyperbolicClassifier`; `predictor()` does.

    Args:
        settings: `Settings()` if left out.
        head: The name of the submodule whose input is the feature. Found if left out.
        **changes: Single fields of `settings`.

    Example:
        >>> from avalanche.training import Naive
        >>> model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[HDFAPlugin(exemplars=5)])
    """

    def __init__(
        self, settings: Settings | None = None, *, head: str | None = None, **changes: Any
    ) -> None:
        super().__init__()
        self.settings, self._head = replace(settings or Settings(), **changes), head
        self._state: Attachment | None = None
        self._stepper: Stepper | None = None
        self._data: Samples | None = None  # of the experience in hand
        self._pending: list[Samples] = []
        self._seen: set[int] = set()
        self._terms: dict[str, list[float]] = defaultdict(list)
        self._tap: Tap | None = None
        self._guard: EvaluationGuard | None = None
        self._scorer: Known | None = None
        self._iterations = self._steps = 0
        refuse_idle(self.settings, "plugin", changes)

    def predictor(self) -> nn.Module:
        """A copy of the model with HDFA's classifier, in eval mode: inputs to logits.

        It takes the model's own arguments, and also has `unknown_score` and `is_unknown`.
        """
        state = self._state
        if state is None or not (self._pending or len(state.trainer.statistics)):
            raise ValueError("HDFAPlugin has not been trained yet. Call strategy.train first.")
        (model, earlier), detector = self._known(), None
        if len(model.classifier.fit.rows):
            detector = Detector.of(model, judge := judge_of(model)).calibrate(scored(judge))
        networks, classifier = copy.deepcopy(([*earlier, state.network], model.classifier))
        return Predictor(networks, state.heads, classifier, detector).eval()

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        check_strategy(strategy, self)

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        self._iterations, self._steps, self._data = 0, 0, None

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # By now every plugin has adapted the data, and every head has grown.
        collate = kwargs.get("collate_fn") or own_collation(strategy.dataloader)
        buffer = shared_buffer(strategy)
        data, targets, changed = fed_samples(strategy, buffer is not None, collate)
        if not len(data):
            return
        feeder = Feeder(strategy, torch.device(strategy.device), kwargs.get("num_workers", 0))
        with seeded(self.settings.seed, feeder.device):
            feeder.find_editors(data, self)
            data = feeder.labelled(data, targets)
        state = self._state = self._state or Attachment(feeder, data, self.settings, self._head)
        state.attach(feeder)
        assert data.labels is not None
        state.grow(ids := data.labels.unique().tolist())
        state.start_classes(data, [k for k in ids if k not in self._seen])
        self._seen.update(ids)
        if not self._pending:
            # If a plugin has changed the transforms, the strategy's buffer lacks those changes.
            remembered = NO_SAMPLES if changed or buffer is None else Samples.of(buffer)
            state.begin(None if _is_online(strategy) else data, remembered)
        if self._stepper is None or not self._pending or self._stepper.device != feeder.device:
            self._stepper = Stepper(state, len(ids))
        self._stepper.follow_growth()
        self._data, self.settings = data, state.settings

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        self._iterations += 1
        if self._stepper is not None:
            self._stepper.add_exemplars(strategy)

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._open_tap()

    def after_forward(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None:
            self._stepper.features = self._close_tap(strategy)

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None:
            for name, value in self._stepper.add_losses(strategy).items():
                self._terms[name].append(value)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self._stepper is not None:
            self._steps += self._stepper.update()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self._publish(strategy)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        data, self._data = self._data, None
        if self._state is None or data is None:
            return
        if self._iterations and not self._steps:
            raise RuntimeError(
                f"{type(strategy).__name__} trained without the forward, backward and update "
                "callbacks, so HDFA's losses never acted. Use a strategy that calls them."
            )
        self._pending.append(data)
        if not _is_online(strategy) or sum(map(len, self._pending)) >= _ONLINE_SAMPLES:
            data, self._pending, self._stepper = Samples.join(self._pending), [], None
            self._state.finish(data, trained=self._steps > 0)
            self._publish(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._guard, self._scorer = EvaluationGuard(strategy), None

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        # Only now is the network on the strategy's device.
        if self._state is not None and self._scorer is None:
            self._scorer = self._known()

    def before_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._open_tap()

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        state, own = self._state, strategy.mb_output
        if state is None or self._scorer is None:
            if isinstance(own, Tensor):  # No class is known, so none is favoured.
                strategy.mb_output = own.new_zeros(len(own), _width(own, strategy))
            return
        features, feeder = self._close_tap(strategy), self._feeder(strategy)
        earlier = [feeder.features(network, strategy.mbatch) for network in self._scorer.earlier]
        own, seen = (
            leaves(own)[state.logits],
            torch.tensor(sorted(self._seen), device=features.device),
        )
        logits = self._scorer.model.classifier.scores(torch.cat([*earlier, features], 1))
        logits = logits.index_select(1, seen)
        logits = widened(logits, seen, max(_width(own, strategy), max(self._seen) + 1))
        logits = logits.to(torch.promote_types(own.dtype, torch.float32))
        strategy.mb_output = with_leaves(strategy.mb_output, {state.logits: logits})

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._guard is not None:
            self._guard.restore()
        self._guard = self._scorer = None

    def _known(self) -> Known:
        state = self._state
        assert state is not None
        state.follow_device()
        if self._pending:
            return state.consolidated(Samples.join(self._pending))
        return Known(state.trainer) if state.training else state.known

    def _feeder(self, strategy: Any) -> Feeder:
        assert self._state is not None
        feeder = copy.copy(self._state.feed)
        feeder.strategy = strategy
        return feeder

    def _open_tap(self) -> None:
        if self._tap is not None:
            self._tap.close()  # Left open by a forward pass that raised.
        self._tap = None if self._state is None else Tap(self._state.network, self._state.heads)

    def _close_tap(self, strategy: Any) -> Tensor:
        features, self._tap = self._tap.close() if self._tap else None, None
        if features is None:
            # A graph that was compiled without hooks runs without them.
            assert self._state is not None
            features = self._feeder(strategy).features(self._state.network, strategy.mbatch)
        return features

    def _publish(self, strategy: Any) -> None:
        if self._state is None:
            return
        values = {name: sum(terms) / len(terms) for name, terms in self._terms.items()}
        self._terms.clear()
        for name, value in (values | {"curvature": self._state.classifier.curvature}).items():
            metric = MetricValue(self, f"HDFA/{name}", value, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(metric)


def _width(logits: Tensor, strategy: Any) -> int:
    return max(logits.shape[-1], int(strategy.mb_y.max()) + 1)


def _is_online(strategy: Any) -> bool:
    return isinstance(strategy.experience, OnlineCLExperience)

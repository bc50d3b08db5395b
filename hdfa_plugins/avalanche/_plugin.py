"""The plugin's callbacks."""

import copy
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.benchmarks.utils import concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training import JointTraining
from torch import Tensor, nn

from hdfa_plugins.avalanche._compatibility import check_strategy
from hdfa_plugins.avalanche._isolation import EvaluationGuard
from hdfa_plugins.avalanche._samples import labels_of
from hdfa_plugins.avalanche._state import State
from hdfa_plugins.avalanche._step import Stepper
from hdfa_plugins.method.classifier import ABSENT, HyperbolicClassifier
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.predictor import Predictor, Tap

# An online stream's sub-experiences are gathered into experiences of this many samples.
_ONLINE_SAMPLES = 1000


class HDFAPlugin(SupervisedPlugin, supports_distributed=True):  # type: ignore[call-arg]
    """Adds HDFA to a strategy: `plugins=[HDFAPlugin()]`.

    The feature is the input of the model's last linear or incremental classifier, or of the
    submodule that `head` names. Keyword arguments change single fields of `settings`.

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
        self._state: State | None = None
        self._stepper: Stepper | None = None
        self._pending: list[Any] = []
        self._seen: set[int] = set()
        self._terms: dict[str, list[float]] = defaultdict(list)
        self._tap: Tap | None = None
        self._guard: EvaluationGuard | None = None
        self._scorer: HyperbolicClassifier | None = None
        self._iterations = self._steps = 0

    def predictor(self) -> nn.Module:
        """A copy of the model with HDFA's classifier, in eval mode: inputs to logits."""
        if self._state is None or not (self._pending or len(self._state.model.statistics)):
            raise ValueError("HDFAPlugin has not been trained yet. Call strategy.train first.")
        network, classifier = copy.deepcopy((self._state.network, self._current_classifier()))
        return Predictor(network, self._state.heads, classifier).eval()

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        check_strategy(strategy, self)

    def after_train_dataset_adaptation(self, strategy: Any, **kwargs: Any) -> None:
        # The last callback before Avalanche rebuilds the optimiser, so a head must grow here.
        data = _new_data(strategy)
        if not len(data):
            return
        if self._state is None:
            self._state = State(strategy, data, self.settings, self._head)
        self._state.attach(strategy, kwargs.get("num_workers", 0))
        ids = labels_of(data).unique().tolist()
        self._state.grow(strategy, ids)
        self._seen.update(ids)

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        data, self._iterations, self._steps = _new_data(strategy), 0, 0
        if self._state is None or not len(data):
            return
        if not self._pending:
            self._state.begin(strategy, None if _is_online(strategy) else data)
        if self._stepper is None or not self._pending:
            self._stepper = Stepper(self._state)
        self._stepper.follow_growth()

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
        data = _new_data(strategy)
        if self._state is None or not len(data):
            return
        if self._iterations and not self._steps:
            raise RuntimeError(
                f"{type(strategy).__name__} trained without the forward, backward and update "
                "callbacks, so HDFA's losses never acted. Use a strategy that calls them."
            )
        self._pending.append(data)
        if not _is_online(strategy) or sum(map(len, self._pending)) >= _ONLINE_SAMPLES:
            data, self._pending, self._stepper = concat_datasets(self._pending), [], None
            self._state.finish(data)
            self._publish(strategy)

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self._guard = EvaluationGuard(strategy)
        if self._state is not None:
            self._scorer = self._current_classifier()

    def before_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        self._open_tap()

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        width = max(
            strategy.mb_output.shape[-1],
            int(strategy.mb_y.max()) + 1,
            max(self._seen, default=0) + 1,
        )
        dtype = torch.promote_types(strategy.mb_output.dtype, torch.float32)
        output = strategy.mb_output.new_full((len(strategy.mb_y), width), ABSENT, dtype=dtype)
        if self._scorer is not None:
            seen = sorted(self._seen)
            output[:, seen] = self._scorer.scores(self._close_tap(strategy))[:, seen].to(dtype)
        strategy.mb_output = output

    def after_eval(self, strategy: Any, **kwargs: Any) -> None:
        if self._guard is not None:
            self._guard.restore()
        self._guard = self._scorer = None

    def _current_classifier(self) -> HyperbolicClassifier:
        assert self._state is not None
        if self._pending:
            return self._state.preview(concat_datasets(self._pending), follow=True)
        return self._state.classifier

    def _open_tap(self) -> None:
        if self._tap is not None:
            self._tap.close()  # Left open by a forward pass that raised.
        self._tap = None if self._state is None else Tap(self._state.network, self._state.heads)

    def _close_tap(self, strategy: Any) -> Tensor:
        features, self._tap = self._tap.close() if self._tap else None, None
        if features is None:
            # A graph that was compiled without hooks runs without them.
            assert self._state is not None
            features = self._state.features(strategy.mb_x)
        return features

    def _publish(self, strategy: Any) -> None:
        if self._state is None:
            return
        values = {name: sum(terms) / len(terms) for name, terms in self._terms.items()}
        self._terms.clear()
        for name, value in (values | {"curvature": self._state.classifier.curvature}).items():
            metric = MetricValue(self, f"HDFA/{name}", value, strategy.clock.train_iterations)
            strategy.evaluator.publish_metric_value(metric)


def _new_data(strategy: Any) -> Any:
    return (
        strategy.adapted_dataset
        if isinstance(strategy, JointTraining)
        else strategy.experience.dataset
    )


def _is_online(strategy: Any) -> bool:
    return isinstance(strategy.experience, OnlineCLExperience)

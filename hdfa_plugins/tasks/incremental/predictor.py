"""Reading the features that enter a network's head, and predicting from them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import takes_as_keywords
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.tasks.incremental.unknown import Detector


class Tap:
    """Records the input of the named submodules until `close`, and leaves no hook after it."""

    def __init__(self, network: nn.Module, heads: Sequence[str]) -> None:
        self._inputs: list[tuple[Tensor, bool]] = []
        self._hooks = [
            network.get_submodule(head).register_forward_pre_hook(self._record, with_kwargs=True)
            for head in heads
        ]

    # Kept out of compiled graphs, which would otherwise go on writing to the first tap.
    @torch.compiler.disable
    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args, *kwargs.values())[0]
        if isinstance(module, nn.Conv2d):  # A head that is pooled afterwards, if at all.
            given = given.mean((-2, -1))
        self._inputs.append((given, torch.is_grad_enabled()))

    def close(self) -> Tensor | None:
        """The first input that arrived in the present gradient mode: others are side passes."""
        for hook in self._hooks:
            hook.remove()
        inputs, self._inputs = self._inputs, []
        return next((x for x, grad in inputs if grad == torch.is_grad_enabled()), None)


class _Reached(Exception):
    """Ends a forward pass at the head, which has nothing to add and may not be able to run."""


class _StoppingTap(Tap):
    @torch.compiler.disable
    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super()._record(module, args, kwargs)
        raise _Reached


def features_of(network: nn.Module, heads: Sequence[str], run: Callable[[], Any]) -> Tensor:
    """`run` the network as far as its head, and return what that was given."""
    tap = _StoppingTap(network, heads)
    try:
        with suppress(_Reached):
            run()
    finally:
        features = tap.close()
    if features is None:
        raise ValueError(
            f"The model ran without calling its head {heads[0]!r}. Name another with head=."
        )
    return features


def features_can_move(network: nn.Module, heads: Sequence[str]) -> bool:
    """Whether training may change the features: by parameters, or by batch-norm statistics."""
    inside = {module for head in heads for module in network.get_submodule(head).modules()}
    return any(
        getattr(module, "track_running_stats", False)
        or any(p.requires_grad for p in module.parameters(recurse=False))
        for module in set(network.modules()) - inside
    )


class Logits(nn.Module):
    """Features to log-probabilities, in plain operations that `torch.export` can trace."""

    def __init__(self, classifier: HyperbolicClassifier, detector: Detector) -> None:
        super().__init__()
        self.classifier, self.detector = classifier, detector
        self.columns: Tensor
        self.register_buffer("columns", classifier.columns_by_id())
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        classifier = self.classifier
        return classifier.read(classifier.fitted(classifier.readout), self.columns, features)

    def unknown_score(self, features: Tensor) -> Tensor:
        return self.detector(self.classifier, features)


class Predictor(nn.Module):
    """Inputs to HDFA's logits: the network's features, scored by the hyperbolic classifier.

    Its methods take what the network takes. A single mapping may also stand for keywords.
    """

    def __init__(
        self,
        networks: Sequence[nn.Module],
        heads: Sequence[str],
        classifier: HyperbolicClassifier,
        detector: Detector | None,
    ) -> None:
        super().__init__()
        self.network, self.heads, self.classifier = networks[-1], tuple(heads), classifier
        self.first = networks[0] if networks[1:] else None  # as it was after one experience
        self.detector = detector or Detector(classifier.in_features).to(classifier.geometry)
        self.register_load_state_dict_pre_hook(_take_structure)

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return self.classifier(self._features(x, args, kwargs))

    def unknown_score(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """(N,): higher for an input of no known class."""
        parts = self._features(x, args, kwargs).split(self.classifier.chunk())
        return torch.cat([self.detector(self.classifier, part) for part in parts])

    @torch.no_grad()
    def is_unknown(self, x: Any = None, false_rejection: float = 0.05, **kwargs: Any) -> Tensor:
        """(N,) booleans, True for about the share `false_rejection` of known classes' inputs."""
        threshold = self.detector.threshold(self.classifier, false_rejection)
        return self.unknown_score(x, **kwargs) > threshold

    def _features(self, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if isinstance(x, Mapping) and takes_as_keywords(self.network, x):
            x, kwargs = None, {**x, **kwargs}
        args = args if x is None else (x, *args)
        networks = [n for n in (self.first, self.network) if n is not None]
        parts = [features_of(n, self.heads, partial(n, *args, **kwargs)) for n in networks]
        return torch.cat(parts, -1)


def _take_structure(module: Predictor, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A state dict may come from before or after the network moved."""
    if not any(key.startswith(f"{prefix}first.") for key in state):
        module.first = None
    elif module.first is None:
        module.first = copy.deepcopy(module.network)
    old, weight = module.classifier, state.get(f"{prefix}classifier.weight")
    if weight is not None and (dim := weight.shape[1]) != old.in_features:
        module.classifier = HyperbolicClassifier(dim, readout=old.readout).to(old.geometry)
        module.detector = Detector(dim).to(old.geometry)
        module.classifier.train(old.training)

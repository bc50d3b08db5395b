"""Modules that predict with a fitted classifier, from features or from a network's inputs."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import takes_as_keywords
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.tasks.incremental.known import Known, together
from hdfa_plugins.tasks.incremental.taps import features_of
from hdfa_plugins.tasks.incremental.unknown import Detector, judge_of, scored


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

    def __init__(self, network: nn.Module, heads: Sequence[str], known: Known) -> None:
        super().__init__()
        model, anchor = known
        self.network, self.classifier = copy.deepcopy((network, model.classifier))
        self.heads = tuple(heads)
        self.first: nn.Module | None = None
        self.anchor: HyperbolicClassifier | None = None  # which reads the first network
        self.share: Any
        self.register_buffer("share", None)  # the anchor's, of the answer
        if anchor is not None:
            self.first, self.anchor = copy.deepcopy((anchor.network, anchor.model.classifier))
            self.share = self.classifier.geometry.new_tensor(anchor.share)
        # The first network's statistics are exact, so its threshold does not go stale.
        reader, self.detector = known.models[-1], Detector(model.classifier.in_features)
        if len(reader.classifier.fit.rows):
            self.detector = Detector.of(reader, judge := judge_of(reader)).calibrate(scored(judge))
        self.detector.to(self.classifier.geometry)
        self.register_load_state_dict_pre_hook(_take_structure)
        self.eval()

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        own = self.classifier(self._features(self._networks, x, args, kwargs))
        if self.anchor is None:
            return own
        return together(own, self.anchor, self._features([self.first], x, args, kwargs), self.share)

    def unknown_score(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """(N,): higher for an input of no known class."""
        reader, networks = self.classifier, self._networks
        if self.anchor is not None:
            reader, networks = self.anchor, [self.first]
        parts = self._features(networks, x, args, kwargs).split(reader.chunk())
        return torch.cat([self.detector(reader, part) for part in parts])

    @torch.no_grad()
    def is_unknown(self, x: Any = None, false_rejection: float = 0.05, **kwargs: Any) -> Tensor:
        """(N,) booleans, True for about the share `false_rejection` of known classes' inputs."""
        threshold = self.detector.threshold(self.anchor or self.classifier, false_rejection)
        return self.unknown_score(x, **kwargs) > threshold

    @property
    def _networks(self) -> list[Any]:
        """Those that `classifier` reads. A stored one without an anchor may read both at once."""
        both = self.first is not None and self.anchor is None
        return [self.first, self.network] if both else [self.network]

    def _features(
        self, networks: Sequence[Any], x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        if isinstance(x, Mapping) and takes_as_keywords(self.network, x):
            x, kwargs = None, {**x, **kwargs}
        args = args if x is None else (x, *args)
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
    if f"{prefix}share" not in state:
        module.anchor = module.share = None
    elif module.anchor is None:
        module.anchor = copy.deepcopy(module.classifier)
        module.share = module.classifier.geometry.new_zeros(())

"""A stand-in for learn2learn's PrototypicalClassifier."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hdfa_plugins._migrations.state_dicts import head_settings
from hdfa_plugins._support.cuda_graphs import replayed
from hdfa_plugins._support.messages import require_few_classes
from hdfa_plugins._support.modules import outside_inference, parameters_to_buffers
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.classifier.inputs import index_labels, label_array
from hdfa_plugins.core.inner_loop import replays
from hdfa_plugins.core.settings import Settings, refuse_unused
from hdfa_plugins.core.statistics import centred
from hdfa_plugins.episodic.learner import EpisodicLearner, Fitted
from hdfa_plugins.learn2learn._encoder import pad_by_class
from hdfa_plugins.learn2learn._outputs import pooled


class HDFAHead(nn.Module):
    """`fit_(support, labels)`, then `head(query)` gives logits in the order of the sorted labels.

    It takes features, and gradients reach both the support's and the queries'. Like the class it
    replaces it has no parameters, so optimisers and MAML see only the backbone's. Built directly,
    it knows no base classes; that suits a backbone which is training. For a finished backbone,
    `FewShotLearner.head()` gives one that knows them, which is better.

    Args:
        support: (N, d) features to fit at once.
        labels: Their N labels.
        distance: "euclidean" or "cosine". HDFA measures in its own way, so all that remains of
            the difference is that "cosine" implies `normalize`.
        normalize: Whether to scale features to unit length first.
        settings: `Settings.episodic()` if left out.
        **changes: Single fields of `settings`, such as `transductive=True`.

    Example:
        >>> head = HDFAHead(torch.randn(6, 16), ["cat", "dog", "eel"] * 2)
        >>> head(torch.randn(4, 16)).shape
        torch.Size([4, 3])
    """

    def __init__(
        self,
        support: Tensor | None = None,
        labels: Any = None,
        distance: str = "euclidean",
        normalize: bool = False,
        *,
        settings: Settings | None = None,
        **changes: Any,
    ) -> None:
        super().__init__()
        self.settings = replace(settings or Settings.episodic(), **changes)
        refuse_unused(self.settings, "episodes", changes)
        if self.settings.meta_steps:
            raise ValueError(
                "A head cannot meta-train, so it takes no meta_steps. Set it to 0, or fit a "
                "FewShotLearner with these settings and take its head()."
            )
        if distance not in ("euclidean", "cosine"):
            raise ValueError(
                f"HDFAHead has a distance of its own, and cannot use {distance!r}. Pass "
                "'euclidean' or 'cosine', or leave it out."
            )
        self.normalize = normalize or distance == "cosine"
        self.core: EpisodicLearner | None = None
        self.classes: np.ndarray | None = None
        self.prototypes: Tensor | None
        self.register_buffer("prototypes", None, persistent=False)
        self.register_load_state_dict_pre_hook(_take_core)
        self._support: tuple[Tensor, Tensor | None] | None = None  # padded, and its mask
        self._fitted: Fitted | None = None
        self._replays = False  # whether the fit is left to the next call, as part of one graph
        self._batched = False
        if support is not None and labels is not None:
            self.fit_(support, labels)

    @outside_inference()
    def fit_(self, support: Tensor, labels: Any) -> Tensor:
        """Fit (N, d) features with N labels of any kind, and return the class means (ways, d).

        A batch of episodes is (B, N, d) with labels (B, N). Its queries are then (B, Q, d).
        """
        shape = tuple(getattr(labels, "shape", None) or np.shape(labels))
        self._batched = support.ndim > 2 and shape == support.shape[:2] and shape[1] > 1
        support, core = self._features(support), self.core
        if core is None or (len(core.metric.gain) != support.shape[-1] and not _has_learned(core)):
            dtype = torch.promote_types(support.dtype, torch.float32)
            core = frozen(EpisodicLearner(support.shape[-1], self.settings))
            self.core = core.to(support.device, dtype)
        assert self.core is not None
        if len(self.core.metric.gain) != support.shape[-1]:
            raise ValueError(
                f"Features have {support.shape[-1]} dimensions, but this head was made for "
                f"{len(self.core.metric.gain)}. Use the backbone that its learner was fitted with."
            )
        self.classes, padded, mask = (_by_episode if self._batched else by_class)(support, labels)
        # Assigned, never updated in place: clone_module's copies share what they start with.
        self._support = padded, mask
        self._fitted, self._replays = None, replays(self.core.settings, padded)
        if not self._replays:
            self._fit()
        self.prototypes = centred(padded, mask)[1]
        return self.prototypes

    def forward(self, query: Tensor) -> Tensor:
        core, query = self._placed(), self._features(query)
        if not self._replays:
            return core.logits(self._fit(), query)
        self._replays = False  # Further queries for this support share one fit.

        def logits(support: Any, query: Tensor) -> Tensor:
            with outside_inference():
                return core.logits(core.fit(*support), query)

        name = "head", core.settings
        return replayed(name, logits, self._support, query, reads=core.buffers())

    def unknown_score(self, query: Tensor) -> Tensor:
        """(Q,): higher for a query that is of none of the support's classes."""
        return self._placed().score(self._fit(), self._features(query)).unknown

    def _fit(self) -> Fitted:
        assert self.core is not None and self._support is not None
        if self._fitted is None:
            with outside_inference(), torch.set_grad_enabled(self._support[0].requires_grad):
                self._fitted = self.core.fit(*self._support)
        return self._fitted

    def _placed(self) -> EpisodicLearner:
        """The core. `.to` has moved the prototypes, but knows nothing of what was fitted."""
        if self.core is None or self._support is None:
            raise ValueError("The head has no classes yet. Call fit_(support, labels) first.")
        assert self.prototypes is not None
        device, dtype = self.prototypes.device, self.core.metric.gain.dtype
        held = self._fitted.readout.kappa if self._fitted else self._support[0]
        if (device, dtype) != (held.device, held.dtype):
            self._support, self._fitted = _each(
                (self._support, self._fitted),
                lambda t: t.to(device, dtype if t.is_floating_point() else None),
            )
        return self.core

    def _features(self, x: Tensor) -> Tensor:
        if self._batched and x.ndim < 3:
            raise ValueError(
                "The head was fitted to a batch of episodes, so the queries must be "
                f"(episodes, queries, dimensions), but they are {tuple(x.shape)}."
            )
        flat, core = x.flatten(1 + self._batched), self.core
        if core is not None and _has_learned(core) and len(core.metric.gain) < flat.shape[-1]:
            # Its learner averaged the backbone's maps or tokens.
            flat = pooled(x.flatten(0, int(self._batched))).reshape(*flat.shape[:-1], -1)
        return nn.functional.normalize(flat, dim=-1) if self.normalize else flat

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the fit, but not its graph, which torch cannot copy."""
        names = "_support", "_fitted", "_buffers"
        own = {name: _each(vars(self)[name], Tensor.detach) for name in names}
        return super().__getstate__() | own


def _has_learned(core: EpisodicLearner) -> bool:
    return bool(len(core.metric.class_means))


def _each(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    tensors = {path: x for path, x in leaves(value).items() if isinstance(x, Tensor)}
    return with_leaves(value, {path: change(x) for path, x in tensors.items()})


def _take_core(head: HDFAHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A head takes the estimator of the state dict that it is given."""
    if (gain := state.get(f"{prefix}core.metric.gain")) is None:
        return
    changes = head_settings(state, prefix, head.settings)
    deciding = changes.keys() & {"estimator", "inner_steps"}
    if head.core and all(getattr(head.settings, name) == changes[name] for name in deciding):
        return
    settings = head.settings = replace(head.settings, **changes)
    place = gain if head.core is None else head.core.metric.gain
    head.core = frozen(EpisodicLearner(len(gain), settings)).to(place)
    head._support = head._fitted = None


def frozen(core: EpisodicLearner) -> EpisodicLearner:
    """A copy whose parameters are buffers. MAML fails on frozen parameters, and on unused ones."""
    parameters_to_buffers(core := copy.deepcopy(core))
    return core


def by_class(features: Tensor, labels: Any) -> tuple[np.ndarray, Tensor, Tensor | None]:
    """The sorted class ids, features (ways, most shots, d), and a mask that is False at padding."""
    classes, rows = _classes_of(labels, len(features))
    return classes, *pad_by_class(features, rows, (len(classes),))


def _by_episode(features: Tensor, labels: Any) -> tuple[np.ndarray, Tensor, Tensor | None]:
    """The same for (B, N, d) features: each has a leading dimension."""
    labels = labels.cpu() if isinstance(labels, Tensor) else labels
    classes, rows = zip(*(_classes_of(own, features.shape[1]) for own in labels), strict=True)
    if len(ways := sorted({len(own) for own in classes})) > 1:
        raise ValueError(f"The episodes of a batch need equally many classes, but have {ways}.")
    flat = (np.stack(rows) + ways[0] * np.arange(len(rows))[:, None]).flatten()
    return np.stack(classes), *pad_by_class(features.flatten(0, 1), flat, (len(rows), ways[0]))


def _classes_of(labels: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted class ids, and each label's place among them."""
    ids = labels.cpu().numpy() if isinstance(labels, Tensor) else labels
    ids = np.asarray(ids, dtype=None if isinstance(ids, np.ndarray) else object).reshape(-1)
    if len(ids) != count or not len(ids):
        raise ValueError(
            f"There are {count} support samples and {len(ids)} labels. Give at least one "
            "sample, and one label for each."
        )
    if ids.dtype.kind == "f" and not np.isnan(ids).any():
        classes, rows = np.unique(ids, return_inverse=True)
    else:
        names, rows = index_labels(ids, len(ids))
        classes = label_array(names) if ids.dtype == object else np.array(names, ids.dtype)
    require_few_classes(len(classes))
    return classes, rows

"""A stand-in for learn2learn's PrototypicalClassifier."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics import centred
from hdfa_plugins.tasks.episodic.learner import EpisodicLearner, Fitted, Scores


class HDFAHead(nn.Module):
    """`fit_(support, labels)`, then `head(query)` gives logits in the order of the sorted labels.

    It takes features, and gradients reach both the support's and the queries'. Like the class it
    replaces it has no parameters, so optimisers and MAML see only the backbone's. Built directly,
    it knows no base classes; `FewShotLearner.head()` gives one that does, which is far better.

    Args:
        support: (N, d) features to fit at once.
        labels: Their N labels.

    Example:
        >>> head = HDFAHead(torch.randn(6, 16), ["cat", "dog", "eel"] * 2)
        >>> head(torch.randn(4, 16)).shape
        torch.Size([4, 3])
    """

    def __init__(self, support: Tensor | None = None, labels: Any = None) -> None:
        super().__init__()
        self.core: EpisodicLearner | None = None
        self.classes: np.ndarray | None = None
        self.prototypes: Tensor | None = None
        self._fitted: Fitted | None = None
        if support is not None and labels is not None:
            self.fit_(support, labels)

    def fit_(self, support: Tensor, labels: Any) -> Tensor:
        """Fit (N, d) features with N labels of any kind, and return the class means (ways, d)."""
        support = support.flatten(1)
        if self.core is None:
            settings = Settings.episodic(flows=False, pairs=0)
            dtype = torch.promote_types(support.dtype, torch.float32)
            self.core = frozen(EpisodicLearner(support.shape[1], settings)).to(
                support.device, dtype
            )
        self.classes, padded, mask = by_class(support, labels)
        # Assigned, never updated in place: clone_module's copies share what they start with.
        self._fitted = self.core.fit(padded, mask)
        self.prototypes = centred(padded, mask)[1]
        return self.prototypes

    def forward(self, query: Tensor) -> Tensor:
        return self._score(query).logits

    def unknown_score(self, query: Tensor) -> Tensor:
        """(Q,): higher for a query that is of none of the support's classes."""
        return self._score(query).unknown

    def _score(self, query: Tensor) -> Scores:
        if self.core is None or self._fitted is None:
            raise ValueError("The head has no classes yet. Call fit_(support, labels) first.")
        return self.core.score(self._fitted, query.flatten(1))


def frozen(core: EpisodicLearner) -> EpisodicLearner:
    """A copy whose parameters are buffers. MAML fails on frozen parameters, and on unused ones."""
    core = copy.deepcopy(core)
    for module in core.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
    return core


def by_class(features: Tensor, labels: Any) -> tuple[np.ndarray, Tensor, Tensor]:
    """The sorted class ids, features (ways, most shots, d), and a mask that is False at padding."""
    ids = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels).reshape(-1)
    if len(ids) != len(features) or not len(ids):
        raise ValueError(
            f"There are {len(features)} support samples and {len(ids)} labels. Give at least one "
            "sample, and one label for each."
        )
    classes, rows, counts = np.unique(ids, return_inverse=True, return_counts=True)
    mask = np.arange(counts.max()) < counts[:, None]
    index = np.zeros(mask.shape, dtype=np.int64)
    index[mask] = rows.argsort(kind="stable")
    device = features.device
    return classes, features[torch.tensor(index, device=device)], torch.tensor(mask, device=device)

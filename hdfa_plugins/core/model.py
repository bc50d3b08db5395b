"""The model of classes that keep arriving."""

import copy

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import rows_of
from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.engines import make_engine
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.meta_training import History
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.readout import arrays_of
from hdfa_plugins.core.settings import INCREMENTAL_CONSTANTS, Settings


class Model(nn.Module):
    """Embedding, class statistics, estimator and readout: all that `HDFA` or the plugin knows.

    The embedding and the readout live in `classifier`, so that a layer of the user's own network
    can be that part, and predict by itself.
    """

    meta_trained: Tensor

    def __init__(self, classifier: HyperbolicClassifier, settings: Settings) -> None:
        super().__init__()
        self.settings, self.history, self.classifier = settings, History(), classifier
        dim, like = classifier.in_features, classifier.geometry
        self.statistics = ClassStatistics(dim, settings.rank, settings.probes).to(like)
        self.estimator = make_engine(dim, settings, INCREMENTAL_CONSTANTS).to(like)
        self.register_buffer("meta_trained", torch.tensor(False, device=like.device))

    @classmethod
    def of_width(cls, dim: int, settings: Settings, like: Tensor | None = None) -> "Model":
        """One with a classifier of its own, on the device and in the dtype of `like`."""
        classifier = HyperbolicClassifier(dim, readout=settings.readout)
        return cls(classifier if like is None else classifier.to(like), settings).eval()

    def fork(self) -> "Model":
        """A copy that shares the large tensors, which are replaced but never changed in place."""
        parts = (self.statistics, self.classifier.fit)
        return copy.deepcopy(self, {id(t): t for part in parts for t in part.buffers()})

    def settle(self, features: Tensor, *, trains: bool = False, keep_frame: bool = False) -> None:
        """Fix the embedding, from a sample of the first data.

        `trains` says that gradients will pass through it. `keep_frame` leaves its transform as it
        is, and only centres: trained weights that will not be refitted depend on it.
        """
        embedding = self.classifier.embedding
        if not keep_frame:
            embedding.fix(features, None, may_bend=self.estimator.space.keeps_lengths, soft=trains)
        embedding.observe(features, memory=0)
        self.classifier.settled.fill_(True)

    def embed(self, features: Tensor) -> Tensor:
        """Features as the statistics take them."""
        return self.estimator.space.embed(self.classifier.embedding, features)

    def place(self, embedded: Tensor) -> Tensor:
        """From there to the space of `moments`, but for their basis."""
        return self.estimator.space.place(self.classifier.embedding, embedded)

    def moments(self, statistics: ClassStatistics | None = None) -> Moments:
        statistics = self.statistics if statistics is None else statistics
        return self.estimator.space.moments(self.classifier.embedding, statistics)

    def reframe(self, statistics: ClassStatistics | None = None) -> None:
        statistics = self.statistics if statistics is None else statistics
        self.estimator.space.reframe(self.classifier.embedding, statistics)

    def remove(self, ids: list[int]) -> None:
        """Forget the classes of these sorted ids, and number the others without gaps."""
        classifier, statistics = self.classifier, self.statistics
        gone = statistics.classes.new_tensor(ids)
        statistics.remove(gone)
        kept = ~torch.isin(classifier.classes, gone)
        classifier.weight = nn.Parameter(classifier.weight.detach()[kept])
        own = classifier.classes[kept]
        classifier.classes = own - torch.searchsorted(gone, own)
        for name in ("classes", "probe_classes", "score_classes"):
            own = getattr(statistics, name)
            setattr(statistics, name, own - torch.searchsorted(gone, own))
        classifier.fit.forget()

    @torch.no_grad()
    def refit(self, only: Tensor | None = None) -> None:
        """Estimate every class and fit its weight. Given ids, `only` their weights change."""
        classifier, ids = self.classifier, self.statistics.classes
        chosen = slice(None) if only is None else torch.isin(ids, only).nonzero()[:, 0]
        with self.estimator.repeatable(ids.device), full_precision(ids.device):
            if only is None:
                self.reframe()
            moments = self.moments()
            assert moments.basis is not None
            estimate = self.estimator.estimate(moments)
            _require_finite(estimate.kappa, *estimate.real[:3])
            classifier.add_classes(ids.tolist())
            if len(ids[chosen]):
                weights = self.estimator.fit(estimate)[: len(ids)] @ moments.basis.mT
                _require_finite(weights)
                fitted_scale = estimate.knobs["readout_scale"]
                scale = fitted_scale if only is None else classifier.geometry[1]
                classifier.set_weights(ids[chosen], weights[chosen], scale)
            curvature = estimate.kappa.square().clamp(1e-8, 10).flatten()
            classifier.geometry = torch.cat([curvature, classifier.geometry[1:]])
            notes = estimate.notes
            del estimate  # It is as large as the statistics.
            self.read_out(moments, notes)

    @torch.no_grad()
    def read_out(self, moments: Moments | None = None, notes: object = None) -> None:
        """Give the classifier the engine's density, for its weights as they are."""
        classifier, ids = self.classifier, self.statistics.classes
        rows = rows_of(classifier.classes, ids)
        with full_precision(ids.device):
            moments = moments or self.moments()
            assert moments.basis is not None
            notes = notes or self.estimator.estimate(moments).notes
            weights = classifier.to_tangent(classifier.weight[rows]) @ moments.basis
            density = self.estimator.density(moments, weights, notes)
            density = self.estimator.with_unknown(density, weights, notes)
        _require_finite(*(arrays_of(density).values() if density else ()))
        classifier.fit.hold(rows, moments.basis, self.estimator.name, density)


def _require_finite(*tensors: Tensor) -> None:
    if tensors and not torch.stack([t.sum().float() for t in tensors]).isfinite().all():
        raise FloatingPointError(
            "A flow diverged: the estimated distributions are not finite. The classifier keeps "
            "its last state. Lower `meta_lr`, or pass flows=False."
        )

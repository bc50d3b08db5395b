"""The four stages, joined into one model of classes that keep arriving."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import StoredModule, rows_of
from hdfa_plugins._support.structures import leaves
from hdfa_plugins.core.estimators import ESTIMATORS, PretrainedEstimator
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.inner_loop import fit_weights, repeatable
from hdfa_plugins.core.meta_training import History
from hdfa_plugins.core.preprocessing import bound
from hdfa_plugins.core.settings import INCREMENTAL_CONSTANTS, Settings
from hdfa_plugins.core.statistics import ClassStatistics, Moments
from hdfa_plugins.core.summaries import Block


class Model(StoredModule):
    """All that `HDFA` or the plugin knows: `learn` gathers statistics, and `refit` does the rest.

    The feature transform, the weights and the density live in `classifier`, so that a layer of the
    user's own network can be that part, and predict by itself.
    """

    meta_trained: Tensor
    layer_widths: tuple[int, ...] = ()  # of the earlier layers that end a multi-layer feature

    def __init__(self, classifier: HyperbolicClassifier, settings: Settings) -> None:
        super().__init__()
        self.settings, self.history, self.classifier = settings, History(), classifier
        dim, like = classifier.in_features, classifier.geometry
        self.statistics = ClassStatistics(dim, settings.rank, settings.probes).to(like)
        estimator = ESTIMATORS[settings.estimator](dim, settings, INCREMENTAL_CONSTANTS)
        self.estimator = estimator.to(like)
        self.register_buffer("meta_trained", torch.tensor(False, device=like.device))

    @classmethod
    def of_width(cls, dim: int, settings: Settings, like: Tensor | None = None) -> "Model":
        """A model with a classifier of its own, on the device and in the dtype of `like`."""
        classifier = HyperbolicClassifier(dim, readout=settings.readout)
        return cls(classifier if like is None else classifier.to(like), settings).eval()

    @property
    def awaits_meta_training(self) -> bool:
        return self.settings.meta_steps > 0 and not self.meta_trained

    @property
    def basis(self) -> Tensor | None:
        """The principal axes of the last fit, if its density has kept them."""
        return self.classifier.fit.basis if len(self.classifier.fit.basis) else None

    def fork(self) -> "Model":
        """A copy that shares the large tensors, which are replaced but never changed in place."""
        parts = (self.statistics, self.classifier.fit)
        return copy.deepcopy(self, {id(t): t for part in parts for t in part.buffers()})

    def settle(self, features: Tensor) -> None:
        """Centre the transform on some of the first features, and stop it following batches."""
        self.classifier.transform.observe(features, memory=0)
        self.classifier.settled.fill_(True)

    def embed(self, features: Tensor) -> Tensor:
        """A backbone's features, as the statistics take them."""
        return self.embed_prepared(self.classifier.transform.prepare(features))

    def embed_prepared(self, prepared: Tensor) -> Tensor:
        """The rest of `embed`, for features that have had the transform's first step."""
        transform = self.classifier.transform
        return bound(transform.standardise(prepared)) if self.estimator.in_ball else prepared

    def standardise(self, embedded: Tensor) -> Tensor:
        """Map embedded features into the space of `moments`, without rotating onto its axes."""
        transform = self.classifier.transform
        return embedded if self.estimator.in_ball else transform.standardise_query(embedded)

    def learn(self, blocks: Iterable[Block], classes: int) -> None:
        """Add blocks of embedded features, of that many classes, to the statistics."""
        first_rows = slice(self.settings.estimate_from or None)
        self.statistics.add((block.select(first_rows) for block in blocks), classes)

    def restandardise(self, statistics: ClassStatistics) -> None:
        """Let the centre and the scales follow the classes, unless statistics depend on them."""
        if not self.estimator.in_ball:
            self.classifier.transform.fit_to_classes(statistics.by_column(), self.layer_widths)

    def moments(
        self, statistics: ClassStatistics | None = None, basis: Tensor | None = None
    ) -> Moments:
        """Of these statistics or the model's, on the axes `basis` or on the principal ones."""
        statistics = self.statistics if statistics is None else statistics
        if self.estimator.in_ball:
            return statistics.moments(basis=basis)
        transform = self.classifier.transform
        moments = statistics.moments(transform.centre, transform.scaling(), basis)
        assert moments.basis is not None
        origin = transform.standardise(transform.zero())[None]
        return moments._replace(origin=origin @ moments.basis)

    @torch.no_grad()
    def refit(self, only: Tensor | None = None, basis: Tensor | None = None) -> None:
        """Estimate every class, and fit its weight. Given ids, `only` their weights change.

        An earlier fit's `basis` spares finding the principal axes, which is most of a wide fit.
        """
        classifier, ids = self.classifier, self.statistics.classes
        with repeatable(self.settings, ids.device), full_precision(ids.device):
            if only is None:
                self.restandardise(self.statistics)
            moments = self.moments(basis=basis)
            basis, distributions = moments.basis, self.estimator(moments)
            assert basis is not None
            chosen = slice(None) if only is None else torch.isin(ids, only).nonzero()[:, 0]
            weights, density = moments.mean[:0], distributions.density
            if len(ids[chosen]):
                weights = fit_weights(distributions, self.settings)[: len(ids)] @ basis.mT
            arrays = (leaf for leaf in leaves(density).values() if isinstance(leaf, Tensor))
            _require_finite(distributions.kappa, *distributions.real[:3], weights, *arrays)

            classifier.add_classes(ids.tolist())
            rows = rows_of(classifier.classes, ids)
            if len(weights):
                fitted_scale = distributions.inner_loop.readout_scale
                scale = fitted_scale if only is None else classifier.geometry[1]
                classifier.set_weights(ids[chosen], weights[chosen], scale)
            curvature = distributions.kappa.square().clamp(1e-8, 10).flatten()
            classifier.geometry = torch.cat([curvature, classifier.geometry[1:]])

            if density:
                # The classifier's weights are the ones that count: `only` may have kept some.
                weights = classifier.to_tangent(classifier.weight[rows]) @ basis
                density = density.for_weights(weights)
        classifier.fit.set(rows, basis, density)

    def remove(self, ids: list[int]) -> None:
        """Forget the classes of these sorted ids, and number the others without gaps."""
        classifier, statistics = self.classifier, self.statistics
        gone = statistics.classes.new_tensor(ids)
        statistics.remove(gone)
        kept = ~torch.isin(classifier.classes, gone)
        classifier.weight = nn.Parameter(classifier.weight.detach()[kept])
        classifier.classes = _renumbered(classifier.classes[kept], gone)
        for name in ("classes", "calibration_classes", "score_classes"):
            setattr(statistics, name, _renumbered(getattr(statistics, name), gone))
        classifier.fit.forget()

    def renew_estimator(self) -> None:
        """Take this release's pretrained ODEs, in place of those that a file brought."""
        if isinstance(old := self.estimator, PretrainedEstimator):
            new = ESTIMATORS[self.settings.estimator](old.dim, old.settings, old.constants)
            self.estimator = new.to(self.classifier.geometry)


def _renumbered(ids: Tensor, gone: Tensor) -> Tensor:
    return ids - torch.searchsorted(gone, ids)


def _require_finite(*tensors: Tensor) -> None:
    if not torch.stack([t.sum().float() for t in tensors]).isfinite().all():
        raise FloatingPointError(
            "A neural ODE diverged: the estimated distributions are not finite. The classifier "
            "keeps its last state. Lower `meta_lr`, or pass flows=False."
        )

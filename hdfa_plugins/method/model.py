"""The model of classes that keep arriving."""

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.estimator import Estimator
from hdfa_plugins.method.meta_training import History
from hdfa_plugins.method.presets import INCREMENTAL_CONSTANTS
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics import ClassStatistics, Moments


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
        self.statistics = ClassStatistics(dim, settings.rank).to(like)
        self.estimator = Estimator(dim, settings, INCREMENTAL_CONSTANTS).to(like)
        self.register_buffer("meta_trained", torch.tensor(False, device=like.device))

    def forward(self, features: Tensor) -> Tensor:
        """Log-probabilities, with class k in column k."""
        return self.classifier.scores(features)

    def settle(self, features: Tensor) -> None:
        """Fix the embedding from a sample of the first data. Statistics depend on it."""
        self.classifier.embedding.observe(features, memory=0)
        self.classifier.settled.fill_(True)

    def embed(self, features: Tensor) -> Tensor:
        """Features as the statistics take them."""
        return self.classifier.embedding(features)

    def new_statistics(self) -> ClassStatistics:
        mean = self.statistics.mean
        return ClassStatistics(mean.shape[1], self.settings.rank).to(mean)

    @torch.no_grad()
    def refit(self, weights: bool = True) -> None:
        """Estimate every class, and give the classifier its densities and perhaps its weights."""
        moments = self.statistics.moments()
        assert moments.basis is not None
        with seeded(self.settings.seed, moments.mean.device):
            estimate = self.estimator.estimate(moments)
            fitted = self.estimator.fit(moments, estimate) if weights else estimate.real.prototype
            result = self.estimator.readout(moments, estimate, fitted)
        if result.density is not None:
            log_det = result.density.log_det - self._few_sample_allowance(moments)
            result = result._replace(density=result.density._replace(log_det=log_det))
        if not all(
            t.isfinite().all() for t in (result.weights, result.kappa, *(result.density or ()))
        ):
            raise FloatingPointError(
                "A flow diverged: the estimated distributions are not finite. The classifier keeps "
                "its last state. Lower `meta_lr`, or pass flows=False."
            )
        self.classifier.install(self.statistics.classes, result, moments.basis, weights)

    def _few_sample_allowance(self, moments: Moments) -> Tensor:
        """What to take off each class's squared Mahalanobis distances, (C, 1).

        A mean of n samples is off by enough to add about dimensions / n to each, so without this
        a class of few samples loses to any class of many. The constants were chosen on held-out
        training data, where 1 / n was too much for one sample and too little for twenty.
        """
        ridge = self.estimator.knobs().ridge * moments.spectrum.mean()
        dimensions = (moments.spectrum / (moments.spectrum + ridge)).sum()
        return 2 * dimensions / (moments.count + 3)

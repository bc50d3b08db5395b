"""The estimator on classes whose means come from their attributes."""

from typing import Any

import torch
from torch import Tensor

from hdfa_plugins.core.estimators import ESTIMATORS
from hdfa_plugins.core.inner_loop import fit_readout
from hdfa_plugins.core.meta_training import outer_loss
from hdfa_plugins.core.preprocessing import bound
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, ZERO_SHOT, Settings
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.episodic.attributes import POWERS, RIDGES, AttributeRegression, cosine, regress
from hdfa_plugins.episodic.learner import Fitted


def zero_shot_settings(**changes: Any) -> Settings:
    return Settings.episodic(**ZERO_SHOT | changes)


_DAMPINGS = (1.5, 0.0, 0.5, 4.0)  # the grid from which validation classes choose


class AttributeLearner(AttributeRegression):
    """The regression gives each class its starting distribution, and the estimator does the rest.

    An unseen class's covariance is the shared one plus the regression's leave-one-out error E.
    Directions that attributes predict badly are also damped, by (1 + damping · E / mean E)^−½.
    Every mean lies in the span of the seen classes' means, so the estimator works in that span.
    """

    _grids = (RIDGES, POWERS, _DAMPINGS)

    def __init__(self, dim: int, settings: Settings) -> None:
        super().__init__(dim, settings.whiten)
        self.settings = settings
        self.estimator = ESTIMATORS[settings.estimator](dim, settings, EPISODIC_CONSTANTS)

    def loss(self, query: Tensor, labels: Tensor, hidden: Tensor) -> Tensor:
        """Treat the seen classes at rows `hidden` as unseen; `labels` count among those."""
        kept = torch.ones_like(self.counts, dtype=torch.bool).index_fill(0, hidden, False)
        moments, project = self._span(self.attributes[hidden], kept)
        readout, distributions, *_ = self._fit(moments)
        logits = readout.all_logits(bound(self.metric.rotate(query) @ project))
        unseen = logits[:, len(kept) - len(hidden) :]
        return outer_loss(unseen, labels, distributions.penalty, self.settings)

    def estimate(self, unseen: Tensor, trace: list[Tensor] | None = None) -> Fitted:
        return self._fit(self._span(unseen)[0], trace)

    def _fit(self, moments: Moments, trace: list[Tensor] | None = None) -> Fitted:
        distributions = self.estimator(moments)
        return Fitted(fit_readout(distributions, self.settings, trace), distributions)

    def _cosines(self, x: Tensor, unseen: Tensor) -> Tensor:
        moments, project = self._span(unseen)
        return cosine(x @ project, moments.mean)

    def _logits(self, x: Tensor, unseen: Tensor) -> Tensor:
        moments, project = self._span(unseen)
        return self._fit(moments).readout.logits(bound(x @ project))

    def _span(self, unseen: Tensor, kept: Tensor | slice = slice(None)) -> tuple[Moments, Tensor]:
        """The moments of seen, then unseen classes, and the map (d, K) from rotated features.

        The rows of `leave_out @ seen` are the regression's errors on classes that it did not see.
        Their singular vectors are the axes on which E is diagonal, and they span the seen means,
        so K ≤ C dimensions lose nothing. On each axis, `gain` damps by the error there, and the
        second step rescales all axes alike so that a typical feature has norm 1.
        """
        metric, (ridge, power, damping) = self.metric, self.choices
        seen = metric.class_means[kept] * metric.gain
        predict, leave_out = regress(self.attributes[kept], unseen, ridge, power)
        axes, singular, _ = torch.linalg.svd((leave_out @ seen).mT, full_matrices=False)
        error, within = singular**2 / len(seen), metric.spectrum @ axes**2
        means = torch.cat([seen, predict @ seen]) @ axes
        gain = (1 + damping * error / error.mean().clamp_min(1e-30)).rsqrt()
        gain = gain * (gain**2 @ (within + means.square().mean(0))).rsqrt()
        count = torch.cat([self.counts[kept], torch.ones_like(unseen[:, 0])])[:, None]
        moments = Moments(
            # The seen-class penalty balances the two kinds, so the pretrained ODEs must not.
            count=count if self.estimator.in_ball else torch.ones_like(count),
            mean=means * gain,
            factor=means.new_zeros(len(means), 0, len(gain)),
            residual=(within * gain**2).expand_as(means),
            spectrum=(within + error) * gain**2,
            basis=metric.basis @ axes,
            predicted=(torch.arange(len(means), device=means.device) >= len(seen)).to(means)[
                :, None
            ],
        )
        return moments, metric.gain[:, None] * axes * gain

"""Classes as mixtures of their parts, and how far the flow `parts` trusts that view."""

from typing import NamedTuple

from torch import Tensor

from hdfa_plugins.core.estimators.cues import part_cues
from hdfa_plugins.core.estimators.flows import SharedFlows
from hdfa_plugins.core.estimators.layout import axis_variances, whitening
from hdfa_plugins.core.estimators.survey import Survey
from hdfa_plugins.core.estimators.tails import log_volume, tail_and_slope
from hdfa_plugins.core.estimators.woodbury import invert
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.parts import Parts
from hdfa_plugins.geometry.numerics import dot, square_sum

DERIVED = ("pull", "offset", "downdate")
_ABSENT = -1e4  # the logit of padding
_PRIOR = 3  # samples, at which a part's own spread and shape have about half of their say


class Mixture(NamedTuple):
    """logit_c = keep · (the whole class's logit) + trust · log Σ_k exp(l_ck), over its K parts.

    l_ck = bias_ck − sharpness · log(1 + q_ck / reach_ck) is a Student-t, like a whole class's.
    The parts have a whitening of their own, since they spread less than the classes do.
    """

    whiten: Tensor  # (1, d)
    shrink: Tensor  # (C, K): of each part's offset from its class's mean
    odds: Tensor  # (C, K): of its own covariance against the shared one
    pull: Tensor  # (C K, d)
    offset: Tensor  # (C K,)
    downdate: Tensor  # (C K, q, d)
    reach: Tensor  # (C, K)
    bias: Tensor  # (C, K)
    sharpness: Tensor
    trust: Tensor
    keep: Tensor

    def logits(self, x: Tensor, whole: Tensor) -> Tensor:
        """From centred features (N, d), and the whole classes' logits (N, C)."""
        z = x * self.whiten
        q = z.square().sum(-1, keepdim=True) - 2 * z @ self.pull.mT + self.offset
        if self.downdate.shape[1]:
            images = z @ self.downdate.flatten(0, 1).mT
            q = q - images.square().unflatten(-1, self.downdate.shape[:2]).sum(-1)
        q = q.clamp_min(0).unflatten(-1, self.reach.shape)
        parts = (self.bias - self.sharpness * (q / self.reach).log1p()).logsumexp(-1)
        return self.keep * whole + self.trust * parts


def fit_mixture(
    flows: SharedFlows, moments: Moments, found: Survey, mean: Tensor, on: bool, augmented: bool
) -> Mixture:
    """`mean` (C, d) has the classes' estimated means, from the centre."""
    parts, count = moments.parts, moments.count
    assert parts is not None
    cues = found.cues | part_cues(moments, parts, found.layout)
    state = flows.parts(cues, found.layout.neighbours, on, augmented)
    common = {name: value.mean() for name, value in state.items()}

    present, counts = parts.share > 0, (parts.share * count).clamp_min(1)
    between = (counts * present).flatten() @ parts.offset.flatten(0, 1).square()
    freedom = (count.sum() - present.sum()).clamp_min(1)
    spectrum = (moments.spectrum * (count - 1).sum() - between).maximum(1e-3 * between) / freedom
    spectrum = spectrum + 1e-4 * found.spread.level
    gain2 = whitening(spectrum / spectrum.mean(), freedom, common)
    gain2 = gain2 / dot(gain2, spectrum)
    variance = gain2 * spectrum
    dimensions = 1 / square_sum(variance)

    stored = {
        "whiten": gain2.sqrt(),
        "shrink": 1.5 * counts / (counts + state["shrink"].exp() + counts / 2),
        "odds": state["own_shape"].exp() * (counts - 1) / (counts + _PRIOR) * dimensions,
    }
    derived, log_det = derive_mixture(stored, parts, mean)
    removed = dot(axis_variances(derived["downdate"]), variance).view_as(counts)
    kept = 1 - (removed * parts.share).sum() / len(count)
    whole = dot(axis_variances(moments.factor) + moments.residual, gain2) * (1 - 1 / count)
    log_spread = ((whole * parts.spread * counts + _PRIOR) / (counts - 1 + _PRIOR)).log()
    log_size = (0.5 + state["doubt"] / 2) * (1 / counts).log1p() + state["size"] / 10
    log_size = log_size + (0.25 + state["spread"] / 2) * log_spread

    tail, slope = tail_and_slope(common["tail"], common["slope"], dimensions)
    volume = log_volume(state, log_det.view_as(counts), log_size, dimensions)
    bias = (1 + state["share"] / 2) * parts.share.clamp_min(1e-6).log() - slope * volume
    trust = common["trust"].sigmoid()
    return Mixture(
        **stored | derived,
        reach=tail * log_size.exp() * kept.clamp_min(1e-3),
        bias=(bias + state["bias"] * (1 + slope).sqrt() / 2).masked_fill(~present, _ABSENT),
        sharpness=slope * (1 + tail),
        trust=trust,
        keep=(1 - trust) * (common["keep"] / 2).exp(),
    )


def derive_mixture(
    stored: dict[str, Tensor], parts: Parts, mean: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """The `DERIVED` fields from the others, and each downdate's log-determinant."""
    whiten, odds = stored["whiten"], stored["odds"].flatten()[:, None]
    means = (mean[:, None] + stored["shrink"][..., None] * parts.offset).flatten(0, 1) * whiten
    downdate, log_det = invert(parts.factor.flatten(0, 1), whiten * (odds + 1e-12).sqrt())
    pull = means - ((downdate @ means[..., None]).mT @ downdate)[:, 0]
    return {"pull": pull, "offset": dot(means, pull)[:, 0], "downdate": downdate}, log_det

"""The shipped readout's classes: a Student-t each, and the few numbers that weigh its terms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.torch_internals import is_traced
from hdfa_plugins.core.estimators.flows import SIGNS, Neighbours
from hdfa_plugins.core.estimators.mixture import Mixture
from hdfa_plugins.core.readout import Readout
from hdfa_plugins.geometry.kernels import dispatch

# Among more classes than this, a query meets only its shortlist with their own covariances.
MANY_CLASSES = 256
_SHORTLIST = 16
_FAR = 6.0  # times a typical squared distance: beyond this the unknown score can only rise
_SHORT = 0.05  # times a typical squared norm: below this it rises too


class Terms(NamedTuple):
    """What the logits are made of, (..., N, C) each, and what the unknown score also reads."""

    logits: Tensor
    own: Tensor  # q
    cosine: Tensor
    origin: Tensor
    white: Tensor  # (..., N, d)


class StudentT(NamedTuple):
    """logit_c = −sharpness_c · log(1 + q_c / reach_c) + two cosines + the ball's nearness + bias_c.

    A query is whitened as z = (x − centre) · whiten. q_c is its squared Mahalanobis distance from
    the class's mean m_c, under the precision I − Σ_j W_cj D_jᵀD_j. D_j is class j's `downdate`, and
    W mixes the class's own with its neighbours'. Expanded, with the constant parts held here,

        q_c = ‖z‖² − Σ_j W_cj ‖D_j z‖² − 2 z·pull_c + offset_c

    The logarithm makes the density a Student-t, which keeps far inputs from being certain.
    Numbers of a class have shape (..., 1, C).
    """

    centre: Tensor  # (..., 1, d)
    whiten: Tensor  # (..., 1, d)
    zero: Tensor  # (..., 1, d): a feature of zeros, whitened
    mean: Tensor  # (..., C, d)
    mean_norm2: Tensor
    pull: Tensor  # (..., C, d)
    offset: Tensor
    odds: Tensor  # (..., C, 1): of its own covariance against the shared one
    downdate: Tensor  # (..., C, r, d)
    lenders: Tensor  # (..., C, k): the j of W, the class itself first
    loans: Tensor  # (..., C, k): W
    kept: Tensor  # the share of a typical squared distance that the downdates leave
    typical: Tensor  # q's typical value, up to a factor for all classes
    reach: Tensor
    sharpness: Tensor
    direction: Tensor  # (..., C, d): for the cosine at the centre, times its weight
    from_zero: Tensor  # (..., C, d): unit vectors, for the cosine at a feature of zeros
    origin_weight: Tensor
    distance_weight: Tensor
    distance_unit: Tensor  # (..., 1, 1)
    bias: Tensor
    background: Tensor  # (..., min(C, d), d): the downdate of one Gaussian of all classes
    # Tensors, once `with_unknown` has added them:
    signs: Any = None  # (..., C, signs): their weights in the unknown score
    location: Any = None  # (..., 1, 1): that score's expected quantiles for known classes are
    width: Any = None  # location + width · logit(level)
    hollow: Any = None  # (..., 1, 1): the slope of that score, for features that are nearly zero
    mixture: Mixture | None = None  # where a class has several parts

    def logits(self, x: Tensor, distances: Tensor, readout: Readout) -> Tensor:
        return self.mixed(x, self.terms(x, self.nearness(distances)).logits)

    def logits_and_unknown(
        self, x: Tensor, distances: Tensor, readout: Readout
    ) -> tuple[Tensor, Tensor]:
        terms = self.terms(x, nearness := self.nearness(distances))
        return self.mixed(x, terms.logits), self.unknown(terms, nearness)

    def mixed(self, x: Tensor, whole: Tensor) -> Tensor:
        return whole if self.mixture is None else self.mixture.logits(x - self.centre, whole)

    def nearness(self, distances: Tensor) -> Tensor:
        """How much nearer each real class's weight is than the average one."""
        distances = distances[..., : self.mean.shape[-2]]
        return distances.mean(-1, keepdim=True) - distances

    def terms(self, x: Tensor, nearness: Tensor) -> Terms:
        """From (..., N, d) features, and their nearness (..., N, C) to the weights in the ball."""
        z = (x - self.centre) * self.whiten
        norm2 = z.square().sum(-1, keepdim=True)
        cosine = z @ self.direction.mT * (norm2 + 0.01).rsqrt()
        origin = _unit(z - self.zero) @ self.from_zero.mT
        weights = self.origin_weight, self.distance_weight, self.bias, self.sharpness, self.reach

        def logits(q: Tensor) -> Tensor:
            return dispatch("student_logits", _logits, q, cosine, origin, nearness, *weights)

        if self.mean.shape[-2] <= MANY_CLASSES:
            q = self._distances(z, norm2)
        else:
            rough = self._shared(z, norm2) * self.kept
            best = logits(rough).topk(_SHORTLIST).indices
            q = rough.scatter(-1, best, self._listed_distances(z, norm2, best))
        return Terms(logits(q), q, cosine, origin, z)

    def unknown(self, terms: Terms, nearness: Tensor) -> Tensor:
        """The log-odds (..., N) that a query is of none of the classes, at even prior odds.

        It is a weighted sum of signs. Each class has weights of its own, and both they and the
        signs are averaged over the classes that the query may belong to.
        """
        chance, z = terms.logits.softmax(-1), terms.white

        def expected(values: Tensor) -> Tensor:
            return (chance * values).sum(-1, keepdim=True)

        norm2 = z.square().sum(-1, keepdim=True)
        background = (norm2 - (z @ self.background.mT).square().sum(-1, keepdim=True)).clamp_min(0)
        relative, plain = terms.own / self.typical, self._shared(z, norm2)
        own, shared = (expected((q + 0.05).log()) for q in (relative, plain / self.typical))
        length = self.direction.square().sum(-1).unsqueeze(-2).add(1e-12).rsqrt()
        around = self.mean_norm2.mean(-1, keepdim=True) + 1
        from_zero = (z - self.zero).square().sum(-1, keepdim=True)
        signs = {
            "own": own,
            "shared": shared,
            "cosine": expected(terms.cosine * length),
            "origin": expected(terms.origin) - terms.origin.mean(-1, keepdim=True),
            "distance": expected(nearness) * self.distance_unit / 4,
            "norm": (norm2 / around + 0.05).log(),
            "background": (background + 0.05).log(),
            "origin_norm": (from_zero / (around + self.zero.square().sum(-1, True)) + 0.05).log(),
            "excess": expected(plain - background).asinh(),
            "confidence": expected(terms.logits.log_softmax(-1)) / 4,
            "constant": torch.ones_like(own),
        }
        # Bounded, so that no mix of weights can make a distant input look known.
        values = 3 * (torch.cat([signs[name] for name in SIGNS], -1) / 3).tanh()
        far = 30 * (expected(relative) / _FAR).clamp_min(1).log()
        # In many dimensions the middle of the classes is empty, yet near them all.
        usual = expected((self.mean - self.zero).square().sum(-1).unsqueeze(-2) + 1)
        far = far + self.hollow * (_SHORT * usual / (from_zero + 1e-3 * usual)).clamp_min(1).log()
        return (values * (chance @ self.signs)).sum(-1) + far.squeeze(-1)

    def _shared(self, z: Tensor, norm2: Tensor) -> Tensor:
        """q under the shared covariance."""
        return (norm2 + self.mean_norm2).add(z @ self.mean.mT, alpha=-2).clamp_min(0)

    def _distances(self, z: Tensor, norm2: Tensor) -> Tensor:
        lent = Neighbours(self.lenders, self.loans).mean(_energies(self.downdate, z)).mT
        return (norm2 - lent + self.offset).add(z @ self.pull.mT, alpha=-2).clamp_min(0)

    def _listed_distances(self, z: Tensor, norm2: Tensor, listed: Tensor) -> Tensor:
        """q for the classes `listed` (..., N, s)."""
        # A few queries touch few classes. A GPU reads all of them sooner than it picks those out.
        few = not is_traced() and z.is_cpu and z.ndim == 2 and len(z)
        if not (few and listed.numel() * self.lenders.shape[-1] < len(self.mean)):
            return self._distances(z, norm2).gather(-1, listed)
        rows, column = listed.flatten(), z.unsqueeze(-1)
        lenders, loans = (t.index_select(0, rows) for t in (self.lenders, self.loans))
        downdates = self.downdate.index_select(0, lenders.flatten()).flatten(0, 1)
        downdates = downdates.view(len(z), len(downdates) // len(z), z.shape[1])
        images = (column.mT @ downdates.mT).view(*lenders.shape, self.downdate.shape[1])
        lent = (images.square().sum(-1) * loans).sum(-1).view_as(listed)
        along = (torch.embedding(self.pull, listed) @ column).squeeze(-1)
        return (norm2 - lent + self.offset.take(listed)).add(along, alpha=-2).clamp_min(0)


def _logits(
    q: Tensor, cosine: Tensor, origin: Tensor, nearness: Tensor, *weights: Tensor
) -> Tensor:
    of_origin, of_nearness, bias, sharpness, reach = weights
    rest = (cosine + bias).addcmul(of_origin, origin).addcmul(of_nearness, nearness)
    return rest.addcmul(sharpness, (q / reach).log1p(), value=-1)


def _energies(downdate: Tensor, z: Tensor) -> Tensor:
    """‖D_j z‖², (..., C, N)."""
    if not downdate.shape[-2]:  # ONNX cannot reshape an empty tensor.
        return downdate.new_zeros(*downdate.shape[:-2], 1) * z[..., :1].mT
    return dispatch("energies", _squared_images, downdate, z)


def _squared_images(downdate: Tensor, z: Tensor) -> Tensor:
    images = downdate.flatten(-3, -2) @ z.mT
    return images.square().unflatten(-2, downdate.shape[-3:-1]).sum(-2)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

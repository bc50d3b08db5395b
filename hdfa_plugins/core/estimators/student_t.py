"""The pretrained estimator's density: how a query becomes logits and an unknown score.

A class is a multivariate Student-t, whose heavy tails keep far inputs from being certain (Andrews,
McNicholas and Subedi, "Model-Based Classification via Mixtures of Multivariate t-Distributions",
2011). `pretrained` says where each number comes from.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from hdfa_plugins._support.structures import under
from hdfa_plugins._support.torch_internals import is_traced
from hdfa_plugins.core.batched import woodbury
from hdfa_plugins.core.distributions import UNLIKELY, Density, Readout
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.core.subclusters import Subclusters
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import dot

# Among more classes than this, a query meets only a shortlist of them with their own covariances.
MANY_CLASSES = 256
SHORTLIST = 16
OOD_FEATURES = ("mahalanobis", "nearness", "from_centre", "from_origin", "background", "constant")
# Two guards, which make the unknown score rise steeply for inputs that training never showed it:
_FAR = 6.0  # beyond this multiple of a typical squared distance,
_SHORT = 0.05  # and below this multiple of a typical squared norm.
GUARD_SLOPE = 30.0
_DERIVED = ("downdate", "precision_mean", "offset")


@dataclass(frozen=True)
class StudentT:
    """K densities of whitened queries z = x · whiten: bias − exponent · log(1 + q / reach).

    q is the squared Mahalanobis distance from a mean m, under the covariance I + odds · GᵀG,
    where G is a whitened factor. The inverse is I − RᵀR, and R is called the downdate. So

        q = ‖z‖² − ‖R z‖² − 2 z·precision_mean + offset
    """

    whiten: Tensor  # (..., 1, d)
    odds: Tensor  # (..., K, 1)
    exponent: Tensor  # (..., 1, 1)
    reach: Tensor  # (..., 1, K)
    bias: Tensor  # (..., 1, K)
    downdate: Tensor  # (..., K, r, d): R
    precision_mean: Tensor  # (..., K, d): (I − RᵀR) m
    offset: Tensor  # (..., 1, K): mᵀ (I − RᵀR) m

    def log_density(self, q: Tensor) -> Tensor:
        return self.bias.addcmul(self.exponent, (q / self.reach).log1p(), value=-1)

    def mahalanobis(self, z: Tensor) -> Tensor:
        """q (..., N, K), of whitened queries (..., N, d)."""
        q = z.square().sum(-1, keepdim=True) - energies(self.downdate, z).mT + self.offset
        return q.add(z @ self.precision_mean.mT, alpha=-2).clamp_min(0)

    def listed_mahalanobis(self, z: Tensor, listed: Tensor) -> Tensor:
        """q (..., N, s), of the densities that are `listed` for each query."""
        # A few queries touch few classes. A GPU reads all of them sooner than it picks those out.
        are_few = not is_traced() and z.is_cpu and z.ndim == 2
        if not (are_few and 0 < listed.numel() < len(self.odds)):
            return self.mahalanobis(z).gather(-1, listed)
        images = (self.downdate[listed] @ z[:, None, :, None]).square().sum((-2, -1))
        along = (self.precision_mean[listed] @ z[..., None]).squeeze(-1)
        q = z.square().sum(-1, keepdim=True) - images + self.offset.take(listed)
        return q.add(along, alpha=-2).clamp_min(0)


def invert(
    whiten: Tensor, odds: Tensor, mean: Tensor, factor: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """The last three fields of `StudentT`, and the covariances' log-determinants (..., K, 1).

    `mean` is whitened already, and `factor` is not.
    """
    downdate, log_det = woodbury(factor, whiten * (odds + 1e-12).sqrt())
    precision_mean = mean - ((downdate @ mean.unsqueeze(-1)).mT @ downdate).squeeze(-2)
    fields = downdate, precision_mean, dot(mean, precision_mean).mT
    return dict(zip(_DERIVED, fields, strict=True)), log_det


def energies(downdate: Tensor, z: Tensor) -> Tensor:
    """‖R z‖² for every downdate and query, (..., K, N)."""
    if not downdate.shape[-2]:  # ONNX cannot reshape an empty tensor.
        return downdate.new_zeros(*downdate.shape[:-2], 1) * z[..., :1].mT
    return dispatch("energies", _squared_images, downdate, z)


def _squared_images(downdate: Tensor, z: Tensor) -> Tensor:
    images = downdate.flatten(-3, -2) @ z.mT
    return images.square().unflatten(-2, downdate.shape[-3:-1]).sum(-2)


@dataclass(frozen=True)
class Mixture:
    """A weighted sum of the whole class's logit and the log of its subclusters' summed densities.

    This is mixture discriminant analysis (Hastie and Tibshirani, 1996). Subclusters vary less than
    their classes do, so they have a whitening of their own.
    """

    components: StudentT  # K for each class, class after class
    offset_share: Tensor  # (C, K): that a subcluster keeps, of its offset from its class's mean
    mixture_weight: Tensor
    whole_weight: Tensor

    def logits(self, centred: Tensor, whole: Tensor) -> Tensor:
        """From centred queries (N, d), and the whole classes' logits (N, C)."""
        q = self.components.mahalanobis(centred * self.components.whiten)
        mixed = self.components.log_density(q).unflatten(-1, self.offset_share.shape).logsumexp(-1)
        return self.whole_weight * whole + self.mixture_weight * mixed

    @classmethod
    def from_arrays(cls, arrays: dict[str, Tensor]) -> Self | None:
        if not arrays:
            return None
        others = {name: t for name, t in arrays.items() if not name.startswith("components_")}
        return cls(StudentT(**under("components_", arrays)), **others)

    @staticmethod
    def means(class_means: Tensor, offset_share: Tensor, subclusters: Subclusters) -> Tensor:
        """The subclusters' means (C K, d), from the classes' centred ones."""
        return (class_means[:, None] + offset_share[..., None] * subclusters.offset).flatten(0, 1)

    @classmethod
    def derive(
        cls, stored: dict[str, Tensor], class_means: Tensor, moments: Moments
    ) -> dict[str, Tensor]:
        """The derived arrays of a density's mixture, if it has one, under their whole names."""
        if "mixture_offset_share" not in stored or moments.subclusters is None:
            return {}
        whiten, odds = stored["mixture_components_whiten"], stored["mixture_components_odds"]
        means = cls.means(class_means, stored["mixture_offset_share"], moments.subclusters) * whiten
        fields = invert(whiten, odds, means, moments.subclusters.factor.flatten(0, 1))[0]
        return {f"mixture_components_{name}": t for name, t in fields.items()}


@dataclass(frozen=True)
class StudentDensity(Density, name="student_t"):
    """logit = a class's log-density + distance_weight · its `nearness` in the ball."""

    in_ball = False
    derived = tuple(f"{of}_{n}" for of in ("classes", "mixture_components") for n in _DERIVED)

    centre: Tensor  # (..., 1, d)
    mean: Tensor  # (..., C, d): centred and whitened
    classes: StudentT
    kept: Tensor  # (..., 1, C): the expected q of a sample that has the shared covariance
    typical: Tensor  # (..., 1, C): q's typical value, up to one factor for all classes
    distance_weight: Tensor  # (..., 1, C)
    feature_variance: Tensor  # (..., 1, d): within and between classes
    distance_unit: Tensor  # (..., 1, 1), which `for_weights` sets
    mixture: Mixture | None  # if any class has several subclusters
    # For the unknown score:
    ood_weights: Tensor  # (..., C, OOD features)
    origin: Tensor  # (..., 1, d): a feature of zeros, centred and whitened
    background: Tensor  # (..., 1, r, d): the downdate of one Gaussian of all the classes
    short_slope: Tensor  # (..., 1, 1): of the guard against features that are nearly zero
    location: Tensor  # (..., 1, 1): known samples' scores are expected to have the quantiles
    width: Tensor  # location + width · logit(level)

    def for_weights(self, weights: Tensor) -> Self:
        """Measure distances in the standard deviation that a typical weight gives them."""
        weights = weights - weights.mean(-2, keepdim=True)
        variance = dot(weights.square(), self.feature_variance).mean(-2, keepdim=True)
        return replace(self, distance_unit=(4 * variance + 1e-10).rsqrt())

    def logits(self, x: Tensor, distances: Tensor, readout: Readout) -> Tensor:
        centred = x - self.centre
        q = self.mahalanobis(centred * self.classes.whiten)
        return self.mixed(centred, self.whole_logits(q, self.nearness(distances)))

    def logits_and_unknown(self, x: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
        centred, nearness = x - self.centre, self.nearness(distances)
        q = self.mahalanobis(z := centred * self.classes.whiten)
        whole = self.whole_logits(q, nearness)
        return self.mixed(centred, whole), self.unknown(z, q, nearness, whole.softmax(-1))

    def mahalanobis(self, z: Tensor) -> Tensor:
        """q (..., N, C). Among very many classes, it is exact only for each query's shortlist."""
        if self.mean.shape[-2] <= MANY_CLASSES:
            return self.classes.mahalanobis(z)
        norms = z.square().sum(-1, keepdim=True) + self.mean.norm(dim=-1).square().unsqueeze(-2)
        rough = norms.add(z @ self.mean.mT, alpha=-2).clamp_min(0) * self.kept
        listed = self.classes.log_density(rough).topk(SHORTLIST).indices
        return rough.scatter(-1, listed, self.classes.listed_mahalanobis(z, listed))

    def nearness(self, distances: Tensor) -> Tensor:
        """How much nearer each real class's weight is than the average one, (..., N, C)."""
        distances = distances[..., : self.mean.shape[-2]]
        return (distances.mean(-1, keepdim=True) - distances) * self.distance_unit

    def whole_logits(self, q: Tensor, nearness: Tensor) -> Tensor:
        return self.classes.log_density(q).addcmul(self.distance_weight, nearness)

    def mixed(self, centred: Tensor, whole: Tensor) -> Tensor:
        return whole if self.mixture is None else self.mixture.logits(centred, whole)

    def unknown(self, z: Tensor, q: Tensor, nearness: Tensor, probabilities: Tensor) -> Tensor:
        """The log-odds (..., N) that a query is of none of the classes, at even prior odds.

        It is a weighted sum of OOD features. Each class has weights of its own, and both they and
        the features are averaged by the query's class `probabilities`. The Mahalanobis distance is
        from Lee et al. (NeurIPS 2018), and the background from Ren et al., "A Simple Fix to
        Mahalanobis Distance for Improving Near-OOD Detection", 2021.
        """

        def expected(values: Tensor) -> Tensor:
            return dot(probabilities, values)

        relative = q / self.typical
        from_centre, from_origin = (x.square().sum(-1, True) for x in (z, z - self.origin))
        usual_from_centre = self.mean.square().sum(-1, True).mean(-2, True) + 1
        usual_from_origin = expected((self.mean - self.origin).square().sum(-1).unsqueeze(-2) + 1)
        background = (from_centre - energies(self.background, z).mT).clamp_min(0)
        features = {
            "mahalanobis": expected((relative + 0.05).log()),
            "nearness": expected(nearness) / 4,
            "from_centre": (from_centre / usual_from_centre + 0.05).log(),
            "from_origin": (from_origin / usual_from_origin + 0.05).log(),
            "background": (background + 0.05).log(),
            "constant": torch.ones_like(background),
        }
        # Bounded, so that no mix of weights can make a distant input look known.
        values = 3 * (torch.cat([features[name] for name in OOD_FEATURES], -1) / 3).tanh()
        score = dot(values, probabilities @ self.ood_weights)
        guards = unknown_guards(
            expected(relative), from_origin, usual_from_origin, self.short_slope
        )
        return (score + guards).squeeze(-1)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Tensor]) -> Self:
        others = {n: t for n, t in arrays.items() if not n.startswith(("classes_", "mixture_"))}
        mixture = Mixture.from_arrays(under("mixture_", arrays))
        return cls(classes=StudentT(**under("classes_", arrays)), mixture=mixture, **others)

    @classmethod
    def derive(cls, stored: dict[str, Tensor], moments: Moments) -> dict[str, Tensor]:
        whiten, mean = stored["classes_whiten"], stored["mean"]
        fields = invert(whiten, stored["classes_odds"], mean, moments.factor)[0]
        of_classes = {f"classes_{name}": t for name, t in fields.items()}
        return of_classes | Mixture.derive(stored, mean / whiten, moments)

    @staticmethod
    def shorten_tail(log_probabilities: Tensor) -> Tensor:
        """Below −UNLIKELY, log-probabilities fall only slowly, and keep their order."""
        beyond = (-UNLIKELY - log_probabilities).relu()
        return log_probabilities.clamp_min(-UNLIKELY) - beyond.log1p()


def unknown_guards(relative: Tensor, norm2: Tensor, usual_norm2: Tensor, slope: Tensor) -> Tensor:
    """What is added to the unknown score of an input that is very far, or nearly zero.

    In many dimensions the middle of the classes is empty, yet near them all, so a feature of zeros
    would otherwise pass for known.
    """
    far = (relative / _FAR).clamp_min(1).log()
    short = (_SHORT * usual_norm2 / (norm2 + 1e-3 * usual_norm2)).clamp_min(1).log()
    return GUARD_SLOPE * far + slope * short

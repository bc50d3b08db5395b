"""The pretrained estimator of versions 2 and 3, and its density.

A saved learner estimates every new support set with the ODEs that its file holds, and a saved
classifier answers from the density that its file holds. Both must answer as they did, so this keeps
the terms that today's estimator has dropped: two cosines, covariances that are borrowed from
neighbours, a regression of each mean on the others, and a second estimate for the loss.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import parameters_to_buffers
from hdfa_plugins._support.structures import under
from hdfa_plugins.core.batched import woodbury
from hdfa_plugins.core.distributions import ClassDistributions, Density, Readout
from hdfa_plugins.core.estimators import layout as inputs_of
from hdfa_plugins.core.estimators.base import Pairs
from hdfa_plugins.core.estimators.layout import Input, Layout, Pooled, axis_variances, evaluate
from hdfa_plugins.core.estimators.paper import Gaussians, PaperEstimator, shrunken
from hdfa_plugins.core.estimators.pretrained import PretrainedEstimator, set_ode, subcluster_mixture
from hdfa_plugins.core.estimators.student_t import (
    Mixture,
    StudentDensity,
    energies,
    unknown_guards,
)
from hdfa_plugins.core.odes import Named, Neighbours, Scaling
from hdfa_plugins.core.preprocessing import bound_gain
from hdfa_plugins.core.settings import Settings, TaskConstants
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry.numerics import cholesky, dot, exact_inner, square_sum

_STATES = {
    "task": "ridge power noise attention tail task_sharpness",
    "classes": "own_mean span_mean neighbour_mean own_shape borrowed_shape doubt spread size "
    "sharpness log_det volume cosine span_cosine origin distance bias",
    "unknown": "own shared cosine origin distance norm background origin_norm excess sure one",
    "threshold": "location width",
    "shapes": "own_mean span_mean neighbour_mean shared own floor tilt",
    "parts": "ridge power tail sharpness trust keep shrink own_odds size_by_count size_by_spread "
    "size log_det_weight size_weight share_weight bias",
}


def exchanged(estimator: Any) -> PretrainedEstimator:
    """An estimator of the other kind than this one, with its settings, place and freezing."""
    kind = PretrainedEstimator if isinstance(estimator, ReleasedEstimator) else ReleasedEstimator
    new = kind(estimator.dim, estimator.settings, estimator.constants).train(estimator.training)
    if not any(True for _ in estimator.parameters()):
        parameters_to_buffers(new)
    return new.to(estimator.hyperparameters.start.scale)


class ReleasedEstimator(PretrainedEstimator):
    def __init__(self, dim: int, settings: Settings, constants: TaskConstants) -> None:
        PaperEstimator.__init__(self, dim, settings, constants)
        given = list((inputs_of.TASK_INPUTS | inputs_of.CLASS_INPUTS).items())
        common = dict([*given[:-2], ("in_span", Input(torch.clone, Scaling(3, -2))), *given[-2:]])
        weighted = common | {"weight_norm": Input(torch.clone, Scaling(log=True, plus=0.02))}
        inputs = {"task": inputs_of.TASK_INPUTS, "shapes": common | inputs_of.ZERO_SHOT_INPUTS}
        inputs["parts"] = common | inputs_of.SUBCLUSTER_INPUTS
        with torch.device("meta"):
            odes = {n: set_ode(inputs.get(n, weighted), s.split(), 48) for n, s in _STATES.items()}
        self.shared = nn.ModuleDict(odes)
        zeros = {n: torch.zeros(t.shape, device="cpu") for n, t in self.shared.state_dict().items()}
        self.shared.load_state_dict(zeros, assign=True)
        self.shared.requires_grad_(settings.flows).register_buffer("hollow", torch.tensor(30.0))
        self.register_load_state_dict_pre_hook(_add_later_odes)

    def starting_values(self) -> dict[str, float]:
        return dict(list(PaperEstimator.starting_values(self).items())[:9])

    def solve(self, name: str, inputs: Named, neighbours: Neighbours | None) -> Named:
        return self.shared[name](inputs, neighbours, self.settings.flows, self.settings.augment)

    def forward(self, moments: Moments, pairs: Pairs | None = None) -> ClassDistributions:
        inputs = evaluate(
            inputs_of.TASK_INPUTS, pooled := Pooled.of(moments, self.settings.augment)
        )
        layout = Layout.of(pooled, task := self.solve("task", inputs, None))
        (gain, _, dimensions), classes = layout.whitening, moments.mean.shape[-2]
        noise = task["noise"].exp() * (classes / dimensions).sqrt() * (0.5 + 1 / moments.count)
        spanned, background = _regress(layout.means, noise + 1e-4 * classes * layout.separation)
        inputs |= evaluate(inputs_of.CLASS_INPUTS | inputs_of.ZERO_SHOT_INPUTS, layout)
        inputs["in_span"] = dot(_unit(spanned), _unit(layout.means))

        state, values = self.solve("shapes", inputs, layout.neighbours), self.hyperparameters()
        mean = moments.mean + (_moved(layout, spanned, state) - layout.means) / gain
        variance = pooled.within.sum(-1, keepdim=True)
        tilt = (pooled.within / pooled.level + 1e-3) ** (state["tilt"] / 8)
        tilt = tilt * variance / dot(tilt, pooled.within) * (state["shared"] / 2).exp()
        to_ball = bound_gain(square_sum(mean) + variance)
        plain = shrunken(moments._replace(mean=mean * to_ball, spectrum=pooled.within), values)
        own, floor = plain.own * (state["own"] / 2).exp(), plain.floor * state["floor"].exp()
        start = Gaussians(plain.moments, plain.shared * tilt, own, floor, to_ball)
        pending = _PendingDensity(self, layout, inputs | task, spanned, background)
        return self.refine(start, values, pairs)._replace(density=pending)


def _add_later_odes(estimator: ReleasedEstimator, state: Named, prefix: str, *_: Any) -> None:
    """Version 2 lacked two ODEs. They are idle at zero, with no trust in subclusters."""
    if f"{prefix}shared.shapes.start" not in state:
        for name, tensor in estimator.shared.state_dict().items():
            if name.startswith(("shapes.", "parts.", "hollow")):
                state.setdefault(f"{prefix}shared.{name}", torch.zeros_like(tensor))
        state[f"{prefix}shared.parts.start"][:, _STATES["parts"].split().index("trust")] = -100


@dataclass(frozen=True)
class _PendingDensity(Density, name="pending"):
    """These ODEs read the fitted weights, so the density has to wait for those."""

    estimator: ReleasedEstimator
    layout: Layout
    known: Named  # the inputs, and the task ODE's state
    spanned: Tensor
    background: Tensor

    def for_weights(self, weights: Tensor) -> "ReleasedDensity":
        layout, solve, task = self.layout, self.estimator.solve, self.known
        pooled, neighbours, count = layout.pooled, layout.neighbours, layout.count
        (gain, variance, dimensions), dim = layout.whitening, weights.shape[-1]
        weights = weights - weights.mean(-2, keepdim=True)
        swing = dot(weights.square(), pooled.within + pooled.between) + 1e-10
        inputs = self.known | {"weight_norm": swing / swing.mean(-2, keepdim=True)}
        state = solve("classes", inputs, neighbours)

        borrowed, rows = (state["borrowed_shape"] - count.log() / 2).sigmoid(), neighbours.rows
        itself = torch.arange(rows.shape[-2], device=rows.device)[:, None].expand_as(rows[..., :1])
        stored = {
            "whiten": gain,
            "zero": (pooled.origin - pooled.centre) * gain,
            "mean": _moved(layout, self.spanned, state),
            "odds": state["own_shape"].exp() * (count - 1) / (count + 20) * dimensions,
            "lenders": torch.cat([itself, rows], -1),
            "loans": torch.cat([1 - borrowed, borrowed * neighbours.weights], -1),
        }
        derived, log_det = _derived(stored, pooled.moments.factor)
        mixed = Neighbours(stored["lenders"], stored["loans"]).mean
        kept = (1 - mixed(dot(axis_variances(derived["downdate"]), variance))).clamp_min(1e-3)
        log_size = (0.5 + state["doubt"] / 2) * (1 / count).log1p() + state["size"] / 10
        log_size = log_size + state["spread"] / 2 * layout.log_spread
        typical = log_size.exp() * kept.mean(-2, keepdim=True)
        tail = (2 * task["tail"]).exp() * 10 / dimensions
        slope = task["task_sharpness"].exp() * dimensions / (2 + dimensions / 20)
        sharpness = slope * (state["sharpness"] / 4).exp() * (1 + tail)
        volume = (0.5 + state["log_det"] / 2) * mixed(log_det) / dimensions
        volume = volume + (0.5 + state["volume"] / 2) * log_size
        bias = sharpness * (1 / tail).log1p() + state["bias"] * (1 + slope).sqrt() / 2
        wide, unit = dim / (dim + 16), (4 * swing.mean(-2, keepdim=True)).rsqrt()
        direction = _unit(layout.means.lerp(self.spanned, state["span_cosine"] / 2))

        mixture = None
        if pooled.moments.subclusters is not None:
            inputs |= evaluate(inputs_of.SUBCLUSTER_INPUTS, layout)
            of_parts = solve("parts", inputs, neighbours)
            mixture = subcluster_mixture(pooled, stored["mean"] / gain, of_parts)
        signs = torch.cat(list(solve("unknown", inputs, neighbours).values()), -1)
        location, width = (
            t.mean(-2, True) for t in solve("threshold", inputs, neighbours).values()
        )
        return ReleasedDensity(
            **stored | derived,
            centre=pooled.centre,
            kept=kept.mT,
            typical=typical.mT,
            reach=(tail * typical).mT,
            sharpness=sharpness.mT,
            direction=direction * dimensions.sqrt() * wide * (state["cosine"] - 1).exp(),
            origin_weight=(dimensions.sqrt() * wide * state["origin"] / 2).mT,
            distance_weight=(unit * (state["distance"] - 0.5).exp() * wide).mT,
            distance_unit=unit,
            bias=(bias - slope * volume).mT,
            background=self.background,
            signs=signs * (1 + dimensions) ** 0.3,
            location=location,
            width=width.exp(),
            hollow=self.estimator.shared.get_buffer("hollow") * (dimensions / 16 - 1).clamp(0, 1),
            mixture=mixture,
        )


@dataclass(frozen=True)
class ReleasedDensity(Density, name="shipped"):
    """A Student-t for each class, whose precision mixes the downdates of its `lenders`."""

    in_ball, prior, shorten_tail = False, 15.0, staticmethod(StudentDensity.shorten_tail)
    derived = ("downdate", "pull", "from_zero", "mean_norm2", "offset", *StudentDensity.derived)

    centre: Tensor
    whiten: Tensor
    zero: Tensor
    mean: Tensor
    mean_norm2: Tensor
    pull: Tensor
    offset: Tensor
    odds: Tensor
    downdate: Tensor
    lenders: Tensor
    loans: Tensor
    kept: Tensor
    typical: Tensor
    reach: Tensor
    sharpness: Tensor
    direction: Tensor
    from_zero: Tensor
    origin_weight: Tensor
    distance_weight: Tensor
    distance_unit: Tensor
    bias: Tensor
    background: Tensor
    signs: Tensor
    location: Tensor
    width: Tensor
    hollow: Tensor
    mixture: Mixture | None

    def logits(self, x: Tensor, distances: Tensor, readout: Readout) -> Tensor:
        return self.logits_and_unknown(x, distances)[0]

    def logits_and_unknown(self, x: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
        distances, z = distances[..., : self.mean.shape[-2]], (x - self.centre) * self.whiten
        nearness = distances.mean(-1, keepdim=True) - distances
        norm2, from_zero = (t.square().sum(-1, keepdim=True) for t in (z, z - self.zero))
        cosine = z @ self.direction.mT * (norm2 + 0.01).rsqrt()
        origin = (z - self.zero) * (from_zero + 1e-6).rsqrt() @ self.from_zero.mT
        rest = cosine + self.bias + self.origin_weight * origin + self.distance_weight * nearness
        plain = (norm2 + self.mean_norm2 - 2 * z @ self.mean.mT).clamp_min(0)
        lent = Neighbours(self.lenders, self.loans).mean(energies(self.downdate, z)).mT
        q = (norm2 - lent + self.offset - 2 * z @ self.pull.mT).clamp_min(0)
        if self.mean.shape[-2] > 256:
            rough = plain * self.kept
            listed = (rest - self.sharpness * (rough / self.reach).log1p()).topk(16).indices
            q = rough.scatter(-1, listed, q.gather(-1, listed))
        logits = rest - self.sharpness * (q / self.reach).log1p()
        probabilities = logits.softmax(-1)

        def expected(values: Tensor) -> Tensor:
            return dot(probabilities, values)

        background = (norm2 - (z @ self.background.mT).square().sum(-1, True)).clamp_min(0)
        around = self.mean_norm2.mean(-1, keepdim=True) + 1
        features = [
            *(expected((own / self.typical + 0.05).log()) for own in (q, plain)),
            expected(cosine * (self.direction.square().sum(-1).unsqueeze(-2) + 1e-12).rsqrt()),
            expected(origin) - origin.mean(-1, keepdim=True),
            expected(nearness) * self.distance_unit / 4,
            (norm2 / around + 0.05).log(),
            (background + 0.05).log(),
            (from_zero / (around + self.zero.square().sum(-1, True)) + 0.05).log(),
            expected(plain - background).asinh(),
            expected(logits.log_softmax(-1)) / 4,
            torch.ones_like(norm2),
        ]
        score = dot(3 * (torch.cat(features, -1) / 3).tanh(), probabilities @ self.signs)
        usual = expected((self.mean - self.zero).square().sum(-1).unsqueeze(-2) + 1)
        score = score + unknown_guards(expected(q / self.typical), from_zero, usual, self.hollow)
        logits = self.mixture.logits(x - self.centre, logits) if self.mixture else logits
        return logits, score.squeeze(-1)

    @classmethod
    def from_arrays(cls, arrays: Named) -> Self:
        whole = {name: t for name, t in arrays.items() if not name.startswith("mixture_")}
        return cls(**whole, mixture=Mixture.from_arrays(under("mixture_", arrays)))

    @classmethod
    def derive(cls, stored: Named, moments: Moments) -> Named:
        of_mixture = Mixture.derive(stored, stored["mean"] / stored["whiten"], moments)
        return _derived(stored, moments.factor)[0] | of_mixture


def _derived(stored: Named, factor: Tensor) -> tuple[Named, Tensor]:
    mean, pull = stored["mean"], stored["mean"]
    downdate, log_det = woodbury(factor, stored["whiten"] * (stored["odds"] + 1e-12).sqrt())
    for rows, loans in zip(stored["lenders"].unbind(-1), stored["loans"].unbind(-1), strict=True):
        lent = downdate.take_along_dim(rows[..., None, None], -3)
        pull = pull - loans[..., None] * ((lent @ mean[..., None]).mT @ lent).squeeze(-2)
    vectors = {"downdate": downdate, "pull": pull, "from_zero": _unit(mean - stored["zero"])}
    return vectors | {"mean_norm2": square_sum(mean).mT, "offset": dot(mean, pull).mT}, log_det


def _moved(layout: Layout, spanned: Tensor, state: Named) -> Tensor:
    means = layout.means
    move = state["own_mean"] * means + state["span_mean"] * (spanned - means)
    move = move + state["neighbour_mean"] * (layout.neighbours.mean(means) - means)
    return means + move * (1 + layout.count * layout.separation).rsqrt() / 2


def _regress(means: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each mean's ridge regression on the others, and the downdate of I + Mᵀ N⁻¹ M."""
    scaled, (classes, dim) = means * noise.rsqrt(), means.shape[-2:]
    small = scaled if classes <= dim else scaled.mT
    identity = torch.eye(small.shape[-2], dtype=means.dtype, device=means.device)
    root = cholesky(exact_inner(small, small) + identity)
    inverse = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
    if classes <= dim:
        downdate = inverse @ scaled
        solved, diagonal = inverse.mT @ downdate, inverse.square().sum(-2).unsqueeze(-1)
    else:
        half = exact_inner(scaled, inverse)
        solved, diagonal = half @ inverse, (1 - square_sum(half)).clamp_min(1e-4)
        downdate = cholesky(identity * 1.0001 - exact_inner(inverse.mT, inverse.mT)).mT
    return means - noise.sqrt() * solved / diagonal, downdate


def _unit(x: Tensor) -> Tensor:
    return x * (square_sum(x) + 1e-4).rsqrt()

"""The geodesic loss's gradient, written out, for so few classes that every Y_jm can be formed.

An episode's tensors are tiny, so its time goes by the number of operations, and autograd would
take three times as many. These are plain operations, which can be differentiated again.
"""

import torch
from torch import Tensor

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.geometry.hyperboloid import stretch
from hdfa_plugins.geometry.numerics import dot, square_sum

MOST_CLASSES = 10


class GeodesicGradient:
    """Tangent weights (..., C, d) to the Riemannian gradient of the sum of the classes' losses.

    The symbols are those of `losses.Geodesic`. With a = sinh²(A/2) and b = sinh²(B/2),

        h_jm = a + b cosh A − 2κ² (sinh A / A) μ_j·Y_jm,       cosh B = √(1 + 4κ² ‖Y_jm‖²)

    Tensors of pairs are (..., C, C, n): the class j, then the weight m.
    """

    def __init__(self, classes: Classes, kappa: Tensor, scale: Tensor | float) -> None:
        prototype, mean, self.diagonal = (t.unsqueeze(-2) for t in classes[:3])
        self.factor, kappa = classes.factor, kappa.unsqueeze(-1)
        self.k4 = k4 = 4 * kappa.square()
        gain, time = stretch(k4 * square_sum(prototype))
        self.space, self.bend = prototype * gain, k4 / (1 + time)
        trace = self.diagonal.sum(-1, True) + square_sum(self.factor.flatten(-2)).unsqueeze(-1)
        gain, self.time = stretch(z2 := k4 * (square_sum(mean) + trace))
        # Both sinh² are held doubled, which spares the halves.
        self.a2, self.toward = z2 * gain.square() / (1 + self.time), k4 * gain * mean
        self.floor = 5e-7 * k4.detach()
        self.logit_scale, self.slope_scale = 2 * scale / kappa, 4 * scale * kappa * gain
        self.own = torch.eye(mean.shape[-3], dtype=mean.dtype, device=mean.device).unsqueeze(-1)

    def __call__(self, weights: Tensor) -> Tensor:
        k4, weights = self.k4, weights.unsqueeze(-3)
        gain, time = stretch(k4 * square_sum(weights))
        w = weights * gain
        y = w.addcmul(dot(w, self.space) * self.bend - time, self.space)
        cosh = (1 + (sinh2 := k4 * square_sum(y))).sqrt()
        raw = self.a2.addcmul(self.time, sinh2 / (1 + cosh)) - dot(y, self.toward)
        h2 = raw.maximum(self.floor)  # 2h = cosh κd − 1
        root = (h2 * (h2 + 2)).sqrt()  # sinh κd
        slope = self.slope_scale / root

        # The logits' slopes against the class's own, and those times Σ_j.
        apart = (sloped := slope * y) - sloped.diagonal(dim1=-3, dim2=-2).mT.unsqueeze(-2)
        pushed = (apart @ self.factor.mT @ self.factor).addcmul(self.diagonal, apart)
        twice = dot(apart, pushed).addcmul(self.logit_scale, (h2 + root).log1p(), value=-1)
        chance = (twice / 2).softmax(-2)

        # Backward from here: d_x is the loss's derivative in x, and `fall` is minus that in h2.
        d_sloped = (d_apart := chance * pushed).addcmul(self.own, d_apart.sum(-2, True), value=-1)
        fall = dot(d_sloped, sloped) * (1 + h2) / root
        fall = fall.addcmul(self.logit_scale, chance - self.own, value=0.5) * (raw == h2) / root
        nearer = self.toward.addcmul(k4 * self.time / cosh, y, value=-1)  # −∂h2/∂y
        d_y = (slope * d_sloped).addcmul(fall, nearer)
        d_beta = dot(d_y, self.space)
        d_w = d_y.addcmul(d_beta * self.bend, self.space).sum(-3, True)
        # From the hyperboloid's coordinates to the frame that is transported from the origin.
        outward = k4 * (dot(d_w, w) / (1 + time) - d_beta.sum(-3, True))
        return d_w.addcmul(outward, w).squeeze(-3)

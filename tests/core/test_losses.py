import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.cost import straightforward
from benchmarks.cost.workloads import random_classes
from hdfa_plugins.core import losses
from hdfa_plugins.core.distributions import ClassNormals, WrappedNormal
from hdfa_plugins.core.losses import augmentation_loss
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.geometry import expmap0, logmap0, pairwise_distance

closed_forms = pytest.mark.parametrize("kind", ["geodesic", "paper"])


def problem(count=5, dim=8, rank=3, c=-0.5, extra=0, dtype=torch.float64):
    kappa = torch.full((1, 1), (-c) ** 0.5, dtype=dtype)
    classes = random_classes(count, dim, rank, kappa)
    classes = classes._replace(mean=classes.mean + 0.1 * torch.randn(count, dim) / dim**0.5)
    weights = torch.cat([classes.prototype, torch.zeros(extra, dim)])
    return classes, kappa, weights + 0.3 * torch.randn_like(weights) / dim**0.5


def with_gradients(bind, kind, classes, kappa, weights, scale=3.0, **options):
    leaves = [t.clone().requires_grad_() for t in (weights, kappa, *classes)]
    loss = bind(kind, ClassNormals(*leaves[2:]), leaves[1], scale, **options)(leaves[0])
    return loss, *torch.autograd.grad(loss.square().sum(), leaves, materialize_grads=True)


@closed_forms
@pytest.mark.parametrize("c", [-1e-4, -0.5, -4.0])
@pytest.mark.parametrize(("rank", "extra"), [(0, 0), (3, 0), (3, 2)])
def test_closed_forms_equal_their_equations(kind, c, rank, extra):
    inputs = problem(rank=rank, c=c, extra=extra)
    expected = with_gradients(straightforward.augmentation_loss, kind, *inputs)
    assert_close(with_gradients(augmentation_loss, kind, *inputs), expected, rtol=1e-6, atol=1e-7)


def test_the_sampled_loss_is_cross_entropy_on_wrapped_normal_draws():
    classes, kappa, weights = problem(extra=1)
    p, mean, diagonal, factor = classes
    normal = WrappedNormal(expmap0(p, -0.5), mean, factor=factor, diagonal=diagonal, c=-0.5)
    x = logmap0(normal.sample((5000,)), -0.5).flatten(0, 1)
    logits = -3 * straightforward.distances(x, weights, kappa)
    expected = cross_entropy(logits, torch.arange(5).repeat(5000), reduction="none")
    loss = augmentation_loss("sampled", classes, kappa, 3.0, draws=5000)(weights)
    assert_close(loss, expected.view(-1, 5).mean(0), rtol=0.03, atol=0.04)


@pytest.mark.parametrize(("dim", "c"), [(64, -0.003), (64, -1.0), (256, -0.3)])
def test_the_geodesic_loss_is_within_2_percent_of_monte_carlo_at_scale_1(dim, c):
    inputs = problem(10, dim, 8, c, dtype=torch.float32)
    closed = with_gradients(augmentation_loss, "geodesic", *inputs, scale=1.0)
    sampled = with_gradients(augmentation_loss, "sampled", *inputs, scale=1.0, draws=1000)
    assert closed[0].mean().item() == pytest.approx(sampled[0].mean().item(), rel=0.02)
    assert cosine_similarity(closed[1].flatten(), sampled[1].flatten(), 0) > 0.95


@pytest.mark.parametrize("dim", [64, 256])
def test_at_the_default_scale_the_geodesic_loss_is_monte_carlos_log_of_an_expectation(dim):
    """That is Jensen's bound. The classes are narrow, since the closed form linearises a logit."""
    (scale, c), count = (Settings().scale, Settings().curvature), 6
    classes, kappa, weights = problem(count, dim, 8, c)
    weights, narrow = 0.6 * normalize(torch.randn_like(weights)), dim / 6400
    p, mean, diagonal, factor = classes
    classes = ClassNormals(p, mean, diagonal := narrow * diagonal, factor := narrow**0.5 * factor)
    normal = WrappedNormal(expmap0(p, c), mean, factor=factor, diagonal=diagonal, c=c)
    x = logmap0(normal.sample((8000,)), c).flatten(0, 1)
    logits = -scale * pairwise_distance(x, weights, c).view(-1, count, count)
    gaps = logits - logits.diagonal(dim1=1, dim2=2)[..., None]
    expected = gaps.exp().sum(-1).mean(0).log()
    loss = augmentation_loss("geodesic", classes, kappa, scale)(weights)
    assert (loss - expected).abs().mean() < 0.15 * (expected - gaps.mean(0).logsumexp(1)).mean()


@closed_forms
def test_hard_negatives_meet_the_factor_and_the_others_its_diagonal(kind):
    classes, kappa, weights = problem(14, extra=2)
    full = augmentation_loss(kind, classes, kappa, 3.0)
    flat = augmentation_loss(kind, classes.with_rank(0), kappa, 3.0)
    shortcut = augmentation_loss(kind, classes, kappa, 3.0, hard_negatives=3)(weights)
    for j in (0, 9):
        # Over a class's own weight and one other, exp(loss) − 1 is that other's term.
        one, others = torch.tensor([j]), [m for m in range(16) if m != j]
        own = classes.select(one)
        plain = own._replace(factor=own.factor[:, :0], diagonal=own.variance())
        exact, rough, logit = (
            torch.cat([loss(weights[[j, m]]).expm1() for m in others])
            for loss in (
                straightforward.augmentation_loss(kind, parts, kappa, scale)
                for parts, scale in [(own, 3.0), (plain, 3.0), (own, 1e-7)]
            )
        )
        near = logit >= logit.topk(3).values[-1]
        assert_close(shortcut[j], exact.where(near, rough).sum().log1p())
    assert (shortcut - full(weights)).abs().mean() < (flat(weights) - full(weights)).abs().mean()


@closed_forms
@pytest.mark.parametrize("hard_negatives", [None, 2])
def test_two_derivatives_match_finite_differences(kind, hard_negatives, monkeypatch):
    monkeypatch.setattr(losses, "_PIECE_NUMBERS", 64)
    classes, kappa, weights = problem(7, 5, 2, extra=1)

    def loss(weights, kappa, scale, *parts):
        return augmentation_loss(
            kind, ClassNormals(*parts), kappa, scale, hard_negatives=hard_negatives
        )(weights)

    batch = [
        torch.stack([t, 0.9 * t]) for t in (weights, kappa, torch.full_like(kappa, 2), *classes)
    ]
    inputs = [t.requires_grad_() for t in batch]
    assert gradcheck(loss, inputs, fast_mode=True)
    assert gradgradcheck(loss, inputs, fast_mode=True)
    assert_close(loss(*inputs)[1], loss(*(t[1] for t in inputs)))
    plain = torch.autograd.grad(loss(*inputs).sum(), inputs)
    assert_close(torch.autograd.grad(loss(*inputs).sum(), inputs, create_graph=True), plain)


@closed_forms
@pytest.mark.parametrize("c", [-1e-8, -0.003, -1.0, -10.0])
@pytest.mark.parametrize("hard_negatives", [None, 2])
def test_float32_agrees_with_float64_where_training_starts(kind, c, hard_negatives):
    classes, kappa, _ = problem(8, 32, c=c)
    single = ClassNormals(*(t.float() for t in classes)), kappa.float(), classes.prototype.float()
    options = {"scale": 10.0, "hard_negatives": hard_negatives}
    got = with_gradients(augmentation_loss, kind, *single, **options)
    exact = with_gradients(augmentation_loss, kind, classes, kappa, classes.prototype, **options)
    assert all(t.isfinite().all() for t in got)
    for a, b in zip(got[:2], exact, strict=False):
        assert (a - b).norm() < 2e-3 * b.norm() + 1e-6


@pytest.mark.parametrize("kind", ["geodesic", "paper", "sampled"])
@pytest.mark.parametrize("c", [-1e-8, -1.0])
def test_zero_weights_and_classes_without_spread_have_two_finite_derivatives(kind, c):
    classes, kappa, _ = problem(c=c, dtype=torch.float32)
    leaves = [torch.zeros_like(t, requires_grad=True) for t in (classes.prototype, *classes)]
    loss = augmentation_loss(kind, ClassNormals(*leaves[1:]), kappa, 10.0)(leaves[0])
    (first,) = torch.autograd.grad(loss.sum(), leaves[0], create_graph=True)
    second = torch.autograd.grad(first.sum(), leaves, materialize_grads=True)
    assert all(t.isfinite().all() for t in (loss, first, *second))


@pytest.mark.parametrize("kind", ["geodesic", "paper", "sampled"])
def test_autocast_changes_nothing(kind):
    inputs = problem(12, 32, dtype=torch.float32)
    results = []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            results.append(augmentation_loss(kind, *inputs[:2], 10.0, hard_negatives=2)(inputs[2]))
    assert_close(*results)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("kind", ["geodesic", "paper", "sampled"])
@pytest.mark.parametrize("hard_negatives", [None, 4])
def test_no_tensor_has_classes_by_classes_by_dimensions(kind, hard_negatives):
    inputs = problem(60, 64, 4)
    with LargestTensor() as largest:
        with_gradients(augmentation_loss, kind, *inputs, hard_negatives=hard_negatives)
    assert 60 * 64 <= largest.elements <= 60 * 60 * 64 / 8

"""Each kernel against PyTorch in float64: on a GPU, or on the CPU with TRITON_INTERPRET=1."""

import os

import pytest
import torch
from torch.nn.functional import normalize

from benchmarks.cost.workloads import Episodes, random_classes
from hdfa_plugins import HDFA
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.estimators.pretrained import pretrained_odes
from hdfa_plugins.core.estimators.student_t import energies
from hdfa_plugins.core.inner_loop import by_autograd, descend_normalised
from hdfa_plugins.core.losses import augmentation_loss
from hdfa_plugins.core.odes import Neighbours
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add, pairwise_distance, use_backend
from hdfa_plugins.geometry.hyperboloid import lift, translate
from hdfa_plugins.learn2learn import HDFAHead

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]

OPERATIONS = {
    "pairwise_distance": pairwise_distance,
    "expmap0": lambda x, y, c: expmap0(x, c),
    "logmap0": lambda x, y, c: logmap0(x, c),
    "lift": lambda x, y, c: torch.cat(lift(x.to(c), (-c).sqrt()), -1),
    "mobius_add": mobius_add,
    "translate": lambda x, y, c: translate(x.to(c), y.to(c), (-c).sqrt()),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def derivatives(function, inputs, second):
    """The value, the gradient by the backward kernel, and a Hessian-vector product."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    value = function(*leaves)
    incoming = torch.arange(value.numel()).cos().view(value.shape).to(value)
    loss, options = (value.square() + value).mul(incoming).sum(), {"materialize_grads": True}
    found = [value, *torch.autograd.grad(loss, leaves, retain_graph=True, **options)]
    if second:
        first = torch.autograd.grad(loss, leaves, create_graph=True, **options)
        found += torch.autograd.grad(first[0].square().sum(), leaves, **options)
    return found


def check(name, function, inputs, tolerance=2e-4, second=True):
    expected = derivatives(function, [t.double() for t in inputs], second)
    with use_backend("triton") as ran:
        got = derivatives(function, [t.to(DEVICE) for t in inputs], second)
    assert ran[name] == "triton" and got[0].dtype == torch.float32
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        allowed = max(tolerance * (10 if index else 1), 2 * torch.finfo(a.dtype).eps)
        assert a.shape == b.shape and (a.cpu() - b).norm() <= allowed * b.norm() + 1e-6, index


def vectors(*shape, longest=0.9):
    lengths = torch.logspace(-1.5, 0, shape[-2])[torch.randperm(shape[-2]), None]
    return normalize(torch.randn(shape), dim=-1) * lengths * longest


@each_operation
@pytest.mark.parametrize(("dim", "c"), [(3, -1.0), (37, -1.0), (130, -0.05)])
def test_odd_sizes(name, dim, c):
    check(name, OPERATIONS[name], [vectors(5, dim), vectors(5, dim, longest=0.7), torch.tensor(c)])


@each_operation
def test_non_contiguous_broadcast_input_with_a_curvature_for_each_batch(name):
    x, y = vectors(2, 1, 3, 14)[..., ::2], vectors(2, 3, 7).mT.contiguous().mT
    check(name, OPERATIONS[name], [x, y, -0.3 - 0.5 * torch.rand(2, 1, 1)])


@each_operation
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(name, dtype):
    x, y = (vectors(3, 19).to(dtype) for _ in range(2))
    check(name, OPERATIONS[name], [x, y, torch.tensor(-1.0)], second=False)


@each_operation
@pytest.mark.parametrize("c", [-1e-8, -10.0])
def test_zero_equal_and_far_vectors_stay_finite(name, c):
    longest = 0.5 if name in ("translate", "lift") else 1e4  # The core bounds its radius.
    x = normalize(torch.randn(4, 5)) * torch.tensor([0, 1e-6, 0.3, longest])[:, None]
    if name in ("logmap0", "mobius_add"):
        x = expmap0(x, c)
    inputs = [t.to(DEVICE) for t in (x, x if name == "pairwise_distance" else -x, torch.tensor(c))]
    with use_backend("triton"):
        got = derivatives(OPERATIONS[name], inputs, second=False)
    assert all(t.isfinite().all() for t in got)
    with use_backend("torch"):
        torch.testing.assert_close(got[0], OPERATIONS[name](*inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("longest", [1.0, 60.0])
def test_distances_over_several_tiles_with_near_and_far_pairs(longest):
    x, w = vectors(67, 70, longest=longest), vectors(69, 70, longest=longest)
    w[:3] = x[:3] * (1 + 1e-2 * torch.randn(3, 70))
    x[-1] = 0
    check("pairwise_distance", pairwise_distance, [x, w, torch.tensor(-1.0)])


@pytest.mark.parametrize("side", [0, 1])
def test_distances_with_a_gradient_for_one_side_only(side):
    fixed = vectors(4, 9)

    def function(free):
        return pairwise_distance(*[free, fixed.to(free)][:: 1 - 2 * side])

    check("pairwise_distance", function, [vectors(3, 9)])


@pytest.mark.parametrize("kind", ["geodesic", "paper"])
@pytest.mark.parametrize(("batch", "hard_negatives"), [((), 2), ((2,), None)])
def test_closed_form_losses(kind, batch, hard_negatives):
    kappa = torch.full((1, 1), 0.6)
    classes = random_classes(5 * (2 if batch else 1), 13, 3, kappa)
    parts = [t.view(*batch, 5, *t.shape[1:]) for t in classes]

    def loss(weights, kappa, scale, *parts):
        return augmentation_loss(
            kind, ClassNormals(*parts), kappa, scale, hard_negatives=hard_negatives
        )(weights)

    weights = vectors(*batch, 7, 26)[..., ::2]
    check(f"{kind}_loss", loss, [weights, kappa, torch.tensor(4.0), *parts])


def test_a_meta_training_step_gives_pytorchs_gradients():
    episodes = Episodes(2, DEVICE, dim=16, meta_batch=1, pairs=6, inner_steps=2, curvature=-0.3)
    with use_backend("triton") as ran:
        got = episodes.step()
    assert {ran[name] for name in ("geodesic_loss", "translate", "pairwise_distance")} == {"triton"}
    assert ran["inner_step"] == "torch"  # Its kernel has no backward pass.
    with use_backend("torch"):
        torch.testing.assert_close(got, episodes.step(), rtol=2e-3, atol=2e-5)


def check_forward(name, function, *inputs):
    def placed(dtype, device):
        return [t.to(device, dtype if t.is_floating_point() else None) for t in inputs]

    with torch.no_grad(), use_backend("triton") as ran:
        got = function(*placed(torch.float32, DEVICE))
    assert ran[name] == "triton"
    expected = function(*placed(torch.float64, "cpu"))
    options = {"check_device": False, "check_dtype": False, "rtol": 2e-4, "atol": 2e-5}
    torch.testing.assert_close(got, expected, **options)


@pytest.mark.parametrize("c", [-1e-6, -3.0])
@pytest.mark.parametrize("name", ["inner_step", "riemannian_gradient"])
def test_inner_steps(name, c):
    def fitted(weights, kappa, rate, preconditioner):
        gradient = by_autograd(lambda w: (3 * w + 1).sin().sum(-1), kappa)
        return descend_normalised(gradient, weights, kappa, 3, rate, preconditioner)

    weights, kappa = vectors(2, 3, 19), (-c * torch.tensor([1, 0.5])).sqrt().view(2, 1, 1)
    weights[0, 0] = 0
    check_forward(name, fitted, weights, kappa, torch.tensor(0.1), torch.rand(19) + 0.5)


@pytest.mark.parametrize(("batch", "rank", "queries"), [((2,), 3, 5), ((), 70, 67)])
def test_energies(batch, rank, queries):
    inputs = torch.randn(*batch, 2, rank, 37) / 9, torch.randn(*batch, queries, 74)[..., ::2]
    check_forward("energies", energies, *inputs)


@pytest.mark.parametrize(
    ("name", "shape", "neighbours"),
    [("task", (1,), 0), ("classes", (2, 19), 4), ("subclusters", (3,), 0)],
)
def test_an_odes_step(name, shape, neighbours):
    rows = torch.randint(shape[-1], (*shape, neighbours))

    def states(values, shares, learns=False):
        ode = getattr(pretrained_odes(), name).to(values).requires_grad_(learns)
        named = dict(zip(ode.inputs, values, strict=False))
        near = Neighbours(rows.to(values.device), shares) if neighbours else None
        return torch.cat(list(ode(named, near, True, True).values()), -1)

    inputs = torch.rand(31, *shape, 1) + 0.1, torch.rand(rows.shape).softmax(-1)
    check("ode_step", states, inputs)
    with use_backend("triton") as ran:
        states(*(t.to(DEVICE) for t in inputs), learns=True)
    assert ran["ode_step"] == "torch"


def test_the_default_reaches_every_kernel_that_no_map_or_other_loss_owns():
    from hdfa_plugins.geometry.kernels._table import OPERATIONS

    x, y = torch.randn(33, 5, device=DEVICE), torch.arange(33) % 11
    with use_backend("triton") as in_training:
        HDFAHead(x[:6].clone().requires_grad_(), [0, 1] * 3)(x[:2])
    with use_backend("triton") as ran:
        got = HDFA(inner_steps=1).fit(x, y).predict_proba(x[:2])
    reached = {name for name, backend in (in_training | ran).items() if backend == "triton"}
    assert OPERATIONS.keys() - reached == {"expmap0", "logmap0", "mobius_add", "paper_loss"}
    with use_backend("torch"):
        assert abs(got - HDFA(inner_steps=1).fit(x, y).predict_proba(x[:2])).max() < 1e-3

"""If one of these fails, torch has changed a private name that `torch_internals.py` uses."""

from functools import partial

import pytest
import torch
from torch.utils.data import default_collate

from hdfa_plugins._support import torch_internals as internals


def test_are_functorch_transforms_active():
    seen = []
    torch.func.grad(lambda x: seen.append(internals.is_traced()) or x)(torch.ones(()))
    assert seen == [True] and not internals.is_traced()


def test_will_engine_execute_node():
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a * b

        @staticmethod
        def backward(ctx, gradient):
            seen.append(internals.wanted(ctx))
            return gradient, gradient

    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    torch.autograd.grad(Product.apply(a * 2, b * 2), a)
    assert seen == [[True, False]]


def test_orig_mod():
    layer = torch.nn.Linear(1, 1)
    assert internals.uncompiled(torch.compile(layer, backend="eager")) is layer


def test_default_collate_fn_map():
    class Own:
        pass

    internals.teach_default_collate(Own, lambda batch, **_: len(batch))
    assert default_collate([Own(), Own()]) == 2


def test_version_counts_changes_in_place():
    before = (values := torch.zeros(2))._version
    assert values.add_(1)._version != before


def test_values_of_an_uncoalesced_tensor():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))
    internals.stored_values(sparse).zero_()
    assert not sparse.to_dense().any()


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9)])
def test_found_inf_skips_a_fused_step(kind):
    ours, plain = (torch.ones(3, requires_grad=True) for _ in range(2))
    fused, reference = kind([ours], 0.1, fused=True), kind([plain], 0.1)
    for gradient in (torch.inf, 1.0, torch.nan, 2.0):
        ours.grad, plain.grad = torch.full((2, 3), gradient)
        internals.step_unless(fused, ~ours.grad.isfinite().all())
        if plain.grad.isfinite().all():
            reference.step()
        torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("keep", [True, False])
def test_foreach_mul_clears_even_nan(keep):
    given = [torch.tensor([[1.5, torch.nan]] * 2, dtype=t).mT for t in (torch.half, torch.float)]
    internals.zero_unless(torch.tensor(keep), changed := [t.clone() for t in given])
    expected = given if keep else list(map(torch.zeros_like, given))
    torch.testing.assert_close(changed, expected, equal_nan=True)

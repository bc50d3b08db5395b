"""If one of these fails, torch has changed a private name that `torch_internals.py` uses."""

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

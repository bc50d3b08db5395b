"""The kernels without a GPU: interpreted, compiled, and chosen."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from hdfa_plugins.geometry import expmap0, pairwise_distance, use_backend

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def run_python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_triton
def test_the_gpu_tests_of_the_kernels_pass_under_the_interpreter():
    # Triton reads the variable as it is imported, so this takes a process of its own.
    report = run_python("-m", "pytest", "-q", "tests/gpu/test_kernels.py", TRITON_INTERPRET="1")
    assert "passed" in report and "skipped" not in report


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_as_it_is_launched(capability, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from hdfa_plugins.geometry.kernels import _table

    compiled = []

    def compile_instead(kernel, *arguments, grid, warmup, **constants):
        options = {key: constants.pop(key) for key in list(constants) if key.startswith("num_")}
        types = [triton.runtime.jit.mangle_type(a) for a in arguments]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        target, source = GPUTarget("cuda", capability, 32), ASTSource(kernel, signature, constants)
        compiled.append(triton.compile(source, target, options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    x, kappa, rows = torch.ones(2, 512), torch.ones(1, 1), torch.ones(32, 64)
    layers = [torch.ones(shape) for shape in [(64, 20), (64, 192), 64, (20, 64), 20]]
    given = {
        "expmap0": [x, kappa],
        "logmap0": [x, kappa],
        "lift": [x, kappa],
        "geodesic_loss": [x] * 4 + [kappa] * 2,
        "paper_loss": [x] * 4 + [kappa] * 2,
        "inner_step": [x] * 3 + [kappa] * 3,
        "energies": [torch.ones(2, 56, 512), x],
        "ode_step": [rows[:, :20], rows, *layers, rows[:, :4].long(), rows[:, :4]],
    }
    for name, operation in _table.OPERATIONS.items():
        x.requires_grad_(name == "pairwise_distance")
        inputs, before = given.get(name, [x, x, kappa]), len(compiled)
        outputs, saved = operation.forward(*inputs)
        if operation.backward:
            operation.backward(outputs[0], *inputs, *saved)
        assert len(compiled) >= before + 1 + bool(operation.backward)
    for kernel in compiled:
        assert kernel.asm["cubin"] and f"sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # What the smallest Ampere cards allow.


@needs_triton
def test_the_distance_kernel_compiles_for_amd():
    code = """
import torch, triton
torch.version.hip = "6.0"
from triton.backends.compiler import GPUTarget
from hdfa_plugins.geometry.kernels import _distance

def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    types = [triton.runtime.jit.mangle_type(a) for a in arguments] + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), constants)
    print(bool(triton.compile(source, GPUTarget("hip", "gfx942", 64)).asm["hsaco"]))

triton.JITFunction.run = compile_instead
inputs = torch.ones(2, 64), torch.ones(2, 64, requires_grad=True), torch.ones(1, 1)
outputs, saved = _distance.forward(*inputs)
_distance.backward(outputs[0], *inputs, *saved)
"""
    assert run_python("-c", code).split() == ["True", "True"]


def test_triton_is_not_imported_until_it_is_asked_for():
    code = (
        "import sys, torch; from hdfa_plugins.geometry import pairwise_distance; "
        "pairwise_distance(torch.ones(1, 2), torch.eye(2)); print('triton' in sys.modules)"
    )
    assert run_python("-c", code).strip() == "False"


def test_a_choice_lasts_for_its_block_and_reports_what_ran():
    x = torch.randn(3, 4)
    with use_backend() as outer:
        with use_backend("triton") as inner:
            expmap0(x.double())
        pairwise_distance(x, x)
    assert (outer, inner) == ({"pairwise_distance": "torch"}, {"expmap0": "torch"})


def test_impossible_choices_name_the_remedy(monkeypatch):
    with pytest.raises(ValueError, match="auto, torch or triton"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match="choose the torch back end"), use_backend("triton"):
        expmap0(torch.ones(2))
    monkeypatch.setitem(sys.modules, "hdfa_plugins.geometry.kernels._table", None)
    with pytest.raises(ValueError, match="pip install triton"), use_backend("triton"):
        expmap0(torch.ones(2))


def test_hand_written_gradients_equal_those_of_torch_func_and_torch_compile():
    x, w = torch.randn(5, 4), torch.randn(3, 4)

    def total(x):
        return pairwise_distance(x, w).sum()

    expected = torch.func.grad(total)(x)
    for function in (total, torch.compile(total, backend="eager")):
        assert_close(torch.autograd.grad(function(x.requires_grad_()), x)[0], expected)

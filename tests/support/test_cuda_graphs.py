import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cost.workloads import Episodes
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins.geometry import pairwise_distance
from tests.support.recorded_graphs import Recording, capturing


def test_without_a_gpu_every_call_is_eager_and_leaves_grad_alone():
    w, unused = torch.ones(3, requires_grad=True), torch.ones(2, requires_grad=True)
    step = GraphedGradients(lambda x: (w * x).sum(), [w, unused])
    for _ in range(6):
        x = torch.randn(3)
        with torch.no_grad():
            loss, gradients = step(x)
        assert_close((loss, *gradients), (x.sum(), x, torch.zeros(2)))
    assert w.grad is None and not loss.requires_grad


class NoHostTraffic(TorchDispatchMode):
    """Meta tensors have no values, so reading one or taking a shape from one fails by itself.

    This refuses the other direction, which a CUDA graph cannot record either: data from the host.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        copies = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        on_host = any(t.is_cpu and (t.ndim or copies) for t in tensors)
        # linalg's plain functions read an error code back; their _ex forms do not.
        if (on_host and any(t.is_meta for t in tensors)) or "check_errors" in str(func):
            raise RuntimeError(f"{func} needs the host")
        return result


@pytest.mark.parametrize(
    "changes", [{}, {"loss": "paper", "rivals": 2}, {"loss": "sampled"}, {"rivals": 2}], ids=str
)
def test_a_meta_training_step_never_waits_for_the_host(changes):
    episodes = Episodes(3, "meta", dim=8, inner_steps=1, **changes)
    step = GraphedGradients(episodes.loss, episodes.parameters)
    with NoHostTraffic():
        _, gradients = step(episodes.support, episodes.queries)
    assert [g.shape for g in gradients] == [p.shape for p in episodes.parameters]


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: torch.ones(2).to(x),
        lambda x: torch.linalg.cholesky(x),
        lambda x: pairwise_distance(x, x),
    ],
)
def test_that_check_catches_waiting(waits):
    with pytest.raises((RuntimeError, NotImplementedError)), NoHostTraffic():
        waits(torch.ones(2, 2, device="meta"))


@pytest.mark.parametrize(
    "needs_host",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.new_tensor([1.0, 2.0]),
        lambda x: torch.eye(2).to(x),
        lambda x: torch.rand(2, device="cpu").to(x),
        lambda x: torch.linalg.cholesky(x),
    ],
)
def test_the_recorder_refuses_what_a_capture_on_cuda_does(needs_host):
    x = torch.eye(2)
    with capturing(Recording()):
        x @ torch.eye(2, device=x.device) * torch.tensor(2.0)
    with pytest.raises(RuntimeError, match="A graph cannot"), capturing(Recording()):
        needs_host(x)

"""The core on a GPU: the CPU's numbers, no waiting for the host, and replay as a CUDA graph."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.cost.workloads import Episodes
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins.geometry import pairwise_distance, use_backend

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def test_cuda_tensors_take_pytorch_by_default():
    x = torch.randn(30, 64) / 8
    with use_backend() as ran:
        assert_close(pairwise_distance(x.cuda(), x.cuda()).cpu(), pairwise_distance(x, x))
    assert ran == {"pairwise_distance": "torch"}


@each_backend
@pytest.mark.parametrize("changes", [{}, {"loss": "paper"}, {"rivals": 2}], ids=str)
def test_a_meta_training_step_gives_the_cpus_gradients_without_waiting(backend, changes):
    cpu, gpu = (Episodes(3, device, dim=64, **changes) for device in ("cpu", "cuda"))
    gpu.support, gpu.queries = cpu.support.cuda(), cpu.queries.cuda()
    with use_backend(backend):
        gpu.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = gpu.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(result, cpu.step(), check_device=False, rtol=5e-3, atol=5e-5)


@each_backend
def test_a_replayed_graph_follows_new_inputs_shapes_and_parameters(backend):
    episodes, evaluations = Episodes(3, "cuda", dim=64), []

    def loss(support, queries):
        evaluations.append(len(support))
        return episodes.loss(support, queries)

    graphed = GraphedGradients(loss, episodes.parameters)
    eager = GraphedGradients(episodes.loss, episodes.parameters, capture=False)
    results = []
    with use_backend(backend):
        for size in [4, 2] * 7:
            inputs = [
                t[:size] + 0.01 * torch.randn_like(t[:size])
                for t in (episodes.support, episodes.queries)
            ]
            results.append((graphed(*inputs), eager(*inputs)))
            for parameter, gradient in zip(episodes.parameters, results[-1][0][1], strict=True):
                parameter.data.sub_(0.01 * gradient)
    assert len(evaluations) == 2 * 4
    for replayed, expected in results:
        assert_close(replayed, expected, rtol=1e-3, atol=1e-5)

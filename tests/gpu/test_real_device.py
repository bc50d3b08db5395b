"""What an emulated device cannot show."""

import contextlib
import functools

import pytest
import torch
from avalanche.training import ICaRL
from torch import nn

from hdfa_plugins import Settings
from hdfa_plugins.core.meta_training import meta_train
from hdfa_plugins.geometry import distance, pairwise_distance
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks
from tests.avalanche.support import classic, mlp, options, quick
from tests.devices.worker import CASES, report
from tests.learn2learn.support import three

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_everything_gives_the_cpus_answers(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cast = functools.partial(torch.autocast, "cuda", torch.bfloat16, cache_enabled=False)
    for name, found in report(
        [case], "cuda", {"plain": contextlib.nullcontext, "autocast": cast}
    ).items():
        assert not isinstance(found, str), found
        assert found < (0.1 if "autocast" in name else 0.02)


def test_icarls_memory_is_read_by_loader_workers():
    model, benchmark = mlp(), classic()
    given = options(model, [plugin := quick()], device="cuda")
    strategy = ICaRL(
        feature_extractor=model[:2],
        classifier=model[2],
        memory_size=5,
        buffer_transform=None,
        fixed_memory=False,
        **given,
    )
    strategy.train(benchmark.train_stream, num_workers=1)
    assert len(plugin._state.known.model.statistics) == 10


def test_a_graph_captures_a_large_batch_of_episodes():
    losses = []
    for graph in (False, True):
        settings = Settings.episodic(meta_steps=6, meta_batch=20, cuda_graph=graph)
        learner = FewShotLearner(settings=settings, device="cuda").fit(*three(FewShotTasks, 2)[:2])
        losses.append(learner.history.losses[:4])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_fit_gathers_on_its_own_gpu(monkeypatch):
    current = []
    monkeypatch.setattr(
        "hdfa_plugins._support.distributed.gather",
        lambda value: current.append(torch.cuda.current_device()) or [value],
    )
    FewShotLearner(nn.Identity(), device="cuda:1").fit(*three(FewShotTasks, 2)[:2])
    assert set(current) == {1} and torch.cuda.current_device() == 0


def test_distances_hold_under_real_tf32():
    x = torch.randn(512, 8).cuda() / 3
    w = x + 0.03 * torch.randn(512, 8).cuda()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert (pairwise_distance(x, w) / distance(x[:, None], w) - 1).abs().max() < 2e-3
    finally:
        matmul.fp32_precision = before


def test_a_resumed_meta_training_run_draws_what_the_unbroken_one_does(tmp_path):
    def run(stop=None, checkpoint=None):
        torch.manual_seed(0)
        layer, steps = nn.Linear(2, 1).cuda(), iter(range(99))

        def loss():
            if next(steps) == stop:
                raise KeyboardInterrupt
            return layer(torch.randn(4, 2, device="cuda")).square().mean()

        return meta_train(layer, loss, None, Settings(meta_steps=6), checkpoint=checkpoint).losses

    with pytest.raises(KeyboardInterrupt):
        run(3, path := tmp_path / "checkpoint")
    assert run(checkpoint=path) == run()

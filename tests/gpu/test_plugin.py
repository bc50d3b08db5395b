import pytest
import torch

from hdfa_plugins import HyperbolicClassifier
from tests.avalanche.support import blobs, classic, mlp, naive, quick, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("hyperbolic", [False, True])
def test_the_plugin_trains_on_a_gpu(mixed, hyperbolic):
    plugin, model = quick(), mlp(HyperbolicClassifier(16) if hyperbolic else None)
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed, cache_enabled=False):
        assert run(naive(model, plugin, device="cuda"), classic()) > 0.9
    x, predictor = blobs(seed=1).tensors[0], plugin.predictor()
    assert torch.equal(predictor(x.cuda()).argmax(1).cpu(), predictor.cpu()(x).argmax(1))


def test_replayed_meta_training_equals_eager():
    losses = []
    for graph in (False, True):
        torch.manual_seed(0)
        plugin = quick(meta_steps=8, cuda_graph=graph)
        naive(mlp(), plugin, device="cuda").train(classic().train_stream[0])
        losses.append(plugin._state.known.model.history.losses[:5])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3, abs=1e-5)

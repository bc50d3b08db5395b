import pytest
import timm
import torch
import torchvision
from avalanche.models import IncrementalClassifier, MTSimpleMLP, SimpleMLP
from torch import nn

from tests.avalanche.support import (
    DIM,
    HARD,
    classic,
    learning,
    logged,
    mlp,
    naive,
    protected,
    quick,
    run,
)


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (lambda: torchvision.models.resnet18(num_classes=4), "fc"),
        (
            lambda: torchvision.models.VisionTransformer(16, 8, 1, 2, 16, 16, num_classes=4),
            "heads.head",
        ),
        (lambda: timm.create_model("test_resnet", num_classes=4), "fc"),
        (lambda: timm.create_model("test_vit", num_classes=4, img_size=16, patch_size=8), "head"),
    ],
)
@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
def test_image_networks(make, head):
    model, plugin = make(), quick()
    if head == "heads.head":
        nn.init.normal_(model.heads.head.weight, std=0.02)
    strategy = naive(
        model, plugin, train_epochs=2, optimizer=torch.optim.SGD(model.parameters(), lr=1e-4)
    )
    assert run(strategy, classic((2, 2), per_class=12, shape=(3, 16, 16))) > 0.5
    assert plugin._state.heads == (head,)
    assert max(logged(strategy, "distillation")) > 0


def test_avalanche_models():
    simple = SimpleMLP(10, DIM, 32, drop_rate=0.1)
    assert protected(learning(simple, quick()))
    plugin = quick()
    assert protected(learning(mlp(IncrementalClassifier(16)), plugin))
    assert plugin._state.heads == ("2",)


@pytest.mark.parametrize("warm", [False, True])
def test_compiled_model(warm):
    torch.compiler.reset()
    model = torch.compile(SimpleMLP(10, DIM, 32, drop_rate=0), backend="eager")
    if warm:
        model(torch.randn(24, DIM))
    assert protected(strategy := learning(model, quick()))
    assert max(logged(strategy, "distillation")) > 0


def test_autocast():
    plugin = quick()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert protected(learning(mlp(), plugin))
    assert plugin._state.known.model.statistics.mean.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions(dtype):
    plugin = quick()
    assert protected(learning(mlp().to(dtype), plugin), classic(dtype=dtype, **HARD))
    assert plugin._state.classifier.weight.dtype == torch.promote_types(dtype, torch.float32)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.body, self.unused = nn.Linear(16, 10), nn.Linear(DIM, 16), nn.Linear(3, 3)

    def forward(self, x):
        return self.out(self.body(x).tanh())


@pytest.mark.parametrize(("head", "found"), [(None, "out"), ("body", "body")])
def test_the_head_is_the_last_to_run_or_the_one_named(head, found):
    plugin = quick(head=head, meta_steps=0)
    run(naive(HeadFirst(), plugin), classic())
    assert plugin._state.heads == (found,)
    assert plugin._state.classifier.in_features == {"out": 16, "body": DIM}[found]


@pytest.mark.parametrize(
    ("make", "head", "message"),
    [
        (lambda: nn.Sequential(nn.LayerNorm(DIM)), None, "found no head.*head="),
        (mlp, "fc", "no submodule 'fc'"),
        (HeadFirst, "unused", "without calling its head"),
        (lambda: MTSimpleMLP(DIM, 8), None, "multi-head"),
        (
            lambda: nn.Sequential(nn.Unflatten(1, (3, 4)), nn.Linear(4, 4), nn.Flatten()),
            None,
            "Flatten or pool",
        ),
    ],
)
def test_models_that_cannot_work_are_refused(make, head, message):
    with pytest.raises(ValueError, match=message):
        naive(make(), quick(head=head)).train(classic().train_stream[0])

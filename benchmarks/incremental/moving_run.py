"""One run of the quick benchmark for a network that keeps training."""

from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import Dataset

from hdfa_plugins import HDFA
from hdfa_plugins.avalanche import HDFAPlugin

CLASSES, EXPERIENCES, EPOCHS, RATE, BATCH = 50, 5, 10, 0.05, 64


def _block(channels: int, width: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*_block(width, width), *_block(width, width)[:2])

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.layers(x)).relu()


def network(kind: str) -> nn.Sequential:
    """Five convolutions with 128 features, or a residual network of seven with 96."""
    if kind == "plain":
        layers = [*_block(3, 32), nn.MaxPool2d(2), *_block(32, 48), *_block(48, 64)]
        layers += [nn.MaxPool2d(2), *_block(64, 96), *_block(96, width := 128)]
    else:
        layers = [*_block(3, 24), *_block(24, 40, 2), _Residual(40)]
        layers += [*_block(40, width := 96, 2), _Residual(96)]
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(body, nn.Linear(width, CLASSES)).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class _Images(Dataset):
    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self.images, self.targets = (pixels.float() - 120) / 64, labels.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.images[row], self.targets[row]


def _augment(image: Tensor) -> Tensor:
    draw = int(torch.randint(50, ()))
    image = image.roll((draw % 5 - 2, draw // 5 % 5 - 2), (1, 2))
    return image.flip(2) if draw >= 25 else image


class _Cosine(SupervisedPlugin):
    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        done = torch.tensor(strategy.clock.train_exp_epochs / EPOCHS)
        strategy.optimizer.param_groups[0]["lr"] = RATE * float(1 + (torch.pi * done).cos()) / 2


def run(
    data: str, kind: str, method: str, seed: int, device: str, changes: dict[str, Any]
) -> dict[str, float]:
    """The final accuracy. `data` holds x, y, test_x and test_y; `changes` are for the plugin."""
    tensors = load_file(data)
    train, test = (_Images(tensors[f"{p}x"], tensors[f"{p}y"]) for p in ("", "test_"))
    torch.manual_seed(seed)
    model, count = network(kind), 1 if method == "joint" else EXPERIENCES
    stream = nc_benchmark(train, test, count, False, seed=seed, train_transform=_augment)
    plugin = HDFAPlugin(seed=seed, **changes)
    added = {"joint": [], "replay": [ReplayPlugin(20 * CLASSES)], "hdfa": [plugin]}[method]
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE, 0.9, weight_decay=5e-4),
        train_mb_size=BATCH,
        train_epochs=EPOCHS,
        device=device,
        plugins=[_Cosine(), *added],
        evaluator=EvaluationPlugin(),
    )

    @torch.no_grad()
    def outputs(module: nn.Module, images: _Images) -> Tensor:
        return torch.cat([module.eval()(x.to(device)).cpu() for x in images.images.split(500)])

    def accuracy(predicted: Any) -> float:
        return 100 * float((torch.as_tensor(predicted) == tensors["test_y"]).float().mean())

    def afresh() -> float:
        fitted = HDFA().fit(outputs(model[0], train), train.targets)
        return accuracy(fitted.predict(outputs(model[0], test)))

    scores: dict[str, float] = {}
    for experience in stream.train_stream:
        strategy.train(experience)
        if method == "hdfa" and not scores:
            scores["frozen"] = afresh()
    final = plugin.predictor() if plugin in added else model
    scores["final"] = accuracy(outputs(final, test).argmax(1))
    return scores | ({"afresh": afresh()} if method in ("hdfa", "joint") else {})

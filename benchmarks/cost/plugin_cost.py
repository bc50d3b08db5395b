"""What the plugin costs: a ResNet18 training step, and time and state at 1,000 classes."""

import copy
import resource
import time
from statistics import median
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import ReplayPlugin
from torch import Tensor, nn

from benchmarks.cost.strategies import naive, one_step, stream
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS, BACKBONE, CLASSES, WIDTHS = 9, "resnet18", 1000, (512, 2048)
REMEMBERED = 90  # classes of 100


class _Distil(SupervisedPlugin):
    """Plain feature distillation, with no pass of the present network beyond the strategy's."""

    previous: nn.Module | None = None
    features: Tensor

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.previous = copy.deepcopy(strategy.model[0]).eval().requires_grad_(False)
        strategy.model[0].register_forward_hook(lambda *call: setattr(self, "features", call[-1]))

    def before_backward(self, strategy: Any, **kwargs: Any) -> None:
        if self.previous is not None:
            strategy.loss = (
                strategy.loss + (self.features - self.previous(strategy.mb_x)).square().mean()
            )


def step_rows() -> list[list[str]]:
    experiences = stream([(range(REMEMBERED), 2), (range(90, 100), 7)], 3, 32, 32)
    variants = {
        "Replay": [],
        "Replay + distillation": [_Distil()],
        "Replay + HDFAPlugin": [HDFAPlugin()],
    }
    steps, times = {}, {name: list[float]() for name in variants}
    for name, plugins in variants.items():
        model = nn.Sequential(make_backbone(BACKBONE), nn.Linear(512, 100))
        steps[name] = one_step(naive(model, 64, DEVICE, ReplayPlugin(180), *plugins), experiences)
    for _ in range(ROUNDS + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            torch.get_device_module(DEVICE).synchronize()
            times[name].append(time.perf_counter() - start)
    ours = times["Replay + HDFAPlugin"][1:]
    return [
        [
            name,
            f"{1000 * median(own[1:]):.0f}",
            f"{median(a / b for a, b in zip(ours, own[1:], strict=True)):.2f}",
        ]
        for name, own in times.items()
    ]


def scale_row(dim: int, per_class: int) -> list[str]:
    plugin, start = HDFAPlugin(), time.perf_counter()
    halves = [(range(first, first + CLASSES // 2), per_class) for first in (0, CLASSES // 2)]
    naive(nn.Linear(dim, CLASSES), 1000, DEVICE, plugin).train(stream(halves, dim))
    seconds, state = time.perf_counter() - start, plugin._state
    assert state is not None and state.own is not None
    held = sum(t.nbytes for t in state.known.model.state_dict().values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = (held, len(state.own.samples) * dim * 4, peak)
    return [
        f"{dim:,}",
        f"{CLASSES * per_class:,}",
        *(f"{size / 1e6:,.0f}" for size in sizes),
        f"{seconds:.0f}",
    ]


def main() -> None:
    arguments(__doc__, data=False)
    torch.manual_seed(0)
    with without_avalanche_warnings():
        scale = [scale_row(dim, 50) for dim in WIDTHS]
        steps = step_rows()
    write_section(
        "speed",
        "The plugin's cost",
        f"One step on {DEVICE}: ResNet18 at 32 px, 64 new and 64 remembered images, 100 "
        f"classes. Medians of {ROUNDS} alternating rounds. Distillation there is the squared "
        "distance to the previous network's features.",
        markdown(["Step", "Milliseconds", "The plugin's step, as a multiple"], steps),
        "1,000 synthetic classes in two experiences, on frozen features, one epoch in batches of "
        "1,000. Peak memory is the process's, up to and including that row.",
        markdown(
            ["Dimensions", "Samples", "State, MB", "Exemplars, MB", "Peak, MB", "Seconds"], scale
        ),
    )


if __name__ == "__main__":
    main()

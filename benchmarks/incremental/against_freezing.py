"""Is the plugin ever worse than freezing the network? Small steps, and pretrained models."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks.finished import once
from benchmarks.inputs import CIFAR_FEATURES, arguments, cifar_images
from benchmarks.pages import markdown, spread, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import read_features, read_images
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.incremental.streams import Stream, make_stream
from hdfa_plugins.experiments.pixels import to_float
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.service.scores import calibration_error

STEPS, EXEMPLARS, TESTED = (1, 2, 5, 10), (20, 0), 100
Data = tuple[Tensor, Tensor, Tensor]  # inputs, labels, and which of them train


class SetUp(NamedTuple):
    title: str
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    epochs: int
    base: int
    classes: int
    samples: int = 0  # a class, that train


def _mlp(width: int, classes: int) -> nn.Module:
    hidden = nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, classes))


def _resnet() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=20)


_SGD, _ADAM = partial(torch.optim.SGD, lr=0.01, momentum=0.9), partial(torch.optim.Adam, lr=3e-3)
SETUPS = {
    "scratch": SetUp(
        "A new network on CIFAR-100's features", partial(_mlp, 512, 30), _SGD, 5, 10, 30, 100
    ),
    "timm": SetUp("A pretrained ResNet18, all of it in train mode", _resnet, _SGD, 3, 10, 20, 40),
}
HARD = {
    "digits": SetUp("Digits", partial(_mlp, 64, 10), _ADAM, 30, 4, 10),
    "fitted": SETUPS["scratch"]._replace(title="CIFAR-100's features", optimizer=_ADAM, epochs=30),
}


@cache
def read(name: str, data: Path, images: Path, validate: bool) -> Data:
    """With `validate`, other classes, and training images in place of the test ones."""
    if name == "digits":
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        return x.float() / 16, y, torch.arange(len(y)) % 2 == validate
    setup = (SETUPS | HARD)[name]
    found = read_images(images) if name == "timm" else read_features(data / CIFAR_FEATURES)
    assert found.is_train is not None
    groups = list(by_label(found.labels).values())[validate::3][: setup.classes]
    train = [rows[found.is_train[rows]] for rows in groups]
    test = train if validate else [rows[~found.is_train[rows]] for rows in groups]
    rows = torch.cat(
        [torch.cat([a[: setup.samples], b[-TESTED:]]) for a, b in zip(train, test, strict=True)]
    )
    inputs = to_float(found.decode(48, rows)) if name == "timm" else found.features[rows].float()  # type: ignore[union-attr]
    place = torch.arange(len(rows))
    return (
        inputs,
        place // (setup.samples + TESTED),
        place % (setup.samples + TESTED) < setup.samples,
    )


def run(name: str, step: int, exemplars: int | None, seed: int, *source: object) -> Result:
    """If `exemplars` is None, the network is frozen: at once if it is pretrained."""
    setup = (SETUPS | HARD)[name]
    sizes = setup.base, *[step] * ((setup.classes - setup.base) // step)
    stream: Stream = make_stream(*read(name, *source), sizes, validate=False)
    torch.manual_seed(seed)
    model, plugin = setup.model(), HDFAPlugin(exemplars=exemplars or 0, seed=seed)
    head = list(model.children())[-1]
    with without_avalanche_warnings():
        strategy = Naive(
            model=model,
            optimizer=setup.optimizer(model.parameters()),
            train_mb_size=32,
            train_epochs=setup.epochs,
            plugins=[plugin],
            evaluator=EvaluationPlugin(),
        )
        for index, experience in enumerate(stream.benchmark().train_stream):
            if exemplars is None and (index or name == "timm"):
                model.requires_grad_(False).zero_grad()
                head.requires_grad_(True)
                strategy.train_epochs = 0
            strategy.train(experience)
    predictor, x, y = plugin.predictor(), stream.inputs[stream.test], stream.labels[stream.test]
    with torch.no_grad():
        confidence, answers = torch.cat([predictor(p) for p in x.split(250)]).softmax(1).max(1)
    right = (answers == y).numpy()
    rejected = torch.cat([predictor.is_unknown(part, 0.05) for part in x.split(500)])
    scores = {"accuracy": 100 * right.mean(), "rejected": 100 * float(rejected.float().mean())}
    return Result(name, 0, scores | {"ece": calibration_error(confidence.numpy(), right)})


def measure(
    name: str, step: int, exemplars: int | None, seed: int, *source: object
) -> dict[str, float]:
    job = name, step, exemplars, seed
    scores = once(job, partial(run, *job, *source), fingerprint(*read(name, *source)))
    print(job, {key: round(value, 1) for key, value in scores.items()}, flush=True)
    return scores


def main() -> None:
    args = arguments(__doc__, seeds=3, jobs=2, validate=False)
    cells: list[tuple[str, int, int | None]]
    cells = [(name, step, count) for name in SETUPS for step, count in product(STEPS, EXEMPLARS)]
    cells += [(name, STEPS[-1], None) for name in SETUPS]
    cells += [
        (name, (own.classes - own.base) // 2, n) for name, own in HARD.items() for n in EXEMPLARS
    ]
    source = args.data, cifar_images(args.data), args.validate
    jobs = [(*cell, seed, *source) for cell in cells for seed in range(args.seeds)]
    runs = iter(in_parallel(measure, jobs, args.jobs))
    found = {cell: [next(runs) for _ in range(args.seeds)] for cell in cells}

    def column(cell: tuple[str, int, int | None], key: str) -> np.ndarray:
        return np.array([scores[key] for scores in found[cell]])

    def checks(cell: tuple[str, int, int | None]) -> list[str]:
        return [spread(column(cell, key)) for key in ("accuracy", "rejected", "ece")]

    heading, sections = ["Accuracy", "Rejected for 5%", "Calibration error"], []
    for name, setup in SETUPS.items():
        frozen = name, STEPS[-1], None
        rows = [["Frozen", "", *checks(frozen), ""]]
        for cell in ((name, *own) for own in product(STEPS, EXEMPLARS)):
            gain = column(cell, "accuracy") - column(frozen, "accuracy")
            rows.append([str(cell[1]), str(cell[2]), *checks(cell), spread(gain)])
        sections += [
            f"### {setup.title}",
            f"{setup.base} of {setup.classes} classes come first. Each has {setup.samples} "
            f"training samples, for {setup.epochs} epochs of SGD at a rate of 0.01.",
            markdown(["Classes a step", "Exemplars", *heading, "Over frozen"], rows),
        ]
    hard = [[HARD[c[0]].title, str(c[2]), *checks(c)] for c in cells if c[0] in HARD]
    write_section(
        "plugin",
        "The plugin against a frozen network",
        "`Naive` with `HDFAPlugin()`, and no other care. The frozen network has the same plugin. "
        "It is frozen after the first classes, or from the start if it is pretrained. Figures are "
        f"of the final predictor on {TESTED} test samples a class, and ± is the standard deviation "
        f"of {args.seeds} seeds. The ResNet18 sees CIFAR-100 at 48 px.",
        *sections,
        "### After hard training",
        "Three experiences of 30 epochs of Adam each. The digits have 900 test samples.",
        markdown(["Data", "Exemplars", *heading], hard),
    )


if __name__ == "__main__":
    main()

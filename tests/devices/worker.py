"""Runs everything on the CPU and on the emulated device, and prints how each run went.

The emulation registers itself globally, so it needs a process of its own.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from hdfa_plugins import HDFA, HDFALoss, HyperbolicClassifier, Settings, WrappedNormal, geometry
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.cli import main
from hdfa_plugins.experiments.dividing import random_split
from hdfa_plugins.experiments.incremental.recipes import Recipe, run_incremental
from hdfa_plugins.experiments.incremental.streams import make_stream
from hdfa_plugins.experiments.training import Schedule
from hdfa_plugins.learn2learn import (
    FewShotLearner,
    HDFAHead,
    OpenSetTasks,
    ZeroShotLearner,
    ZeroShotTasks,
)
from tests.avalanche.support import accuracy, blobs, classic, mlp, naive
from tests.learn2learn.support import ATTRIBUTES, DIM, quick, three

X, Y = blobs(per_class=12).tensors
X = X + 2 * torch.randn(X.shape, generator=torch.Generator().manual_seed(0))


def classifier(device):
    x = X.to(device)
    model = (
        HDFA(probes=10, inner_steps=2)
        .fit(x[:72], Y[:72])
        .add_classes(x[72:], Y[72:])
        .remove_classes([3])
    )
    answers = [model.predict_proba(x), model.unknown_score(x), snapshot_of(model).threshold(0.1)]
    model.save("saved")
    answers += [HDFA.load("saved").to(device).predict_proba(x), model.module()(x).exp()]
    return [*answers, model.to("cpu").predict_proba(x)]


def many_classes(device):
    x = torch.randn(270, 8)
    return [HDFA(inner_steps=1).fit(x.to(device), np.arange(270) % 260).predict_proba(x[:9])]


def first_release(device):
    model = HDFA.load(Path(__file__).parents[1] / "released" / "v1" / "classifier.safetensors")
    return [model.to(device).predict_proba(X[:, :6]), model.unknown_score(X[:, :6])]


def plugin(device, head=None, settings=None):
    model, plugin, benchmark = (
        mlp(head),
        HDFAPlugin(settings, inner_steps=2, probes=6),
        classic(per_class=6),
    )
    strategy = naive(model, plugin, device=device)
    strategy.train(benchmark.train_stream[:2])
    answers = [accuracy(strategy, benchmark.test_stream) / 100]
    answers.append(plugin.predictor()(X.to(device)).softmax(1).mean(0))
    model.cpu()
    answers.append(plugin.predictor()(X).softmax(1).mean(0))
    strategy.device = torch.device("cpu")
    strategy.train(benchmark.train_stream[2])
    strategy.device = torch.device(device)
    return [*answers, accuracy(strategy, benchmark.test_stream) / 100]


def plugin_as_in_the_paper(device):
    return plugin(device, HyperbolicClassifier(16), Settings.paper(meta_steps=0, flows=False))


def plugin_at_a_fault(device):
    """A device's fault is read at the epoch's end, and reaches no weight before."""
    strategy = naive(model := mlp(), HDFAPlugin(), device=device)
    model[1].register_forward_hook(lambda own, _, x: x * torch.nan if own.training else x)
    try:
        strategy.train(classic(per_class=12).train_stream[0])
    except ValueError as error:
        assert "NaN or infinity at step 0" in str(error)
        return list(model.parameters())
    raise AssertionError("NaN was trained on.")


def images(device):
    labels = torch.arange(16) % 4
    pixels = (60 * labels[:, None, None, None] + torch.randint(20, (16, 3, 8, 8))).byte()
    stream = make_stream(pixels, labels, torch.arange(16) < 12, (2, 2), validate=False)
    recipe = Recipe("small", Schedule(1, 1e-3), Schedule(1, 1e-3), stretches=False)
    results = run_incremental(stream, recipe, ["er-ace", "icarl"], device=device)
    return [result.scores["final_accuracy"] / 100 for result in results]


def by_default_there(device):
    """Draws from a generator of the CPU must name it."""
    with torch.device(device):
        return [*classifier(device), *loss(device), *head(device), random_split(9, 0).test]


def draws_there(device):
    """What is drawn on the device follows the setting `seed`, and leaves its generator alone."""
    settings, found = Settings.paper(meta_steps=0, inner_steps=1, loss="sampled"), []
    state = (
        torch.get_rng_state if device == "cpu" else torch.get_device_module(device).get_rng_state
    )
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = state()
        with torch.device(device):
            model = HDFA(settings).fit(X[:36].to(device), Y[:36])
            flows = snapshot_of(model).model.estimator.parameters()
            found.append([torch.as_tensor(x).cpu() for x in (model.sample(2)[0], *flows)])
        assert torch.equal(state(), before)
    return [(a - b).abs().max() for a, b in zip(*found, strict=True)]


def few_shot(device):
    tasks = three(OpenSetTasks, 2, episodes=4)
    learner = FewShotLearner(nn.Linear(DIM, DIM), quick(meta_steps=1, inner_steps=1), device=device)
    learner.fit(*tasks[:2], backbone_lr=1e-4).save("saved")
    e = tasks[2][0]
    loaded = FewShotLearner.load("saved", nn.Linear(DIM, DIM))
    answers = [learner.evaluate(tasks[2]).accuracy / 100]
    for own in (learner, loaded, learner.to("cpu"), loaded.to(device)):
        answers.append(own.predict(e.support, e.support_labels, e.query).logits.softmax(1))
    return answers


def zero_shot(device):
    tasks = three(ZeroShotTasks, ATTRIBUTES)
    learner = ZeroShotLearner(settings=quick(meta_steps=1, inner_steps=1), device=device).fit(
        *tasks[:2]
    )
    return [learner.evaluate(tasks[2]).t1 / 100]


def head(device):
    moved = HDFAHead(X[::4], Y[::4]).to(device)
    x = X.to(device, copy=True).requires_grad_()
    HDFAHead(x[::4], Y[::4])(x).logsumexp(1).mean().backward()
    return [moved(x).softmax(1), x.grad]


def loss(device):
    criterion = HDFALoss(X.shape[1], 10, synthetic=True)
    # A device's generator would draw other weights than the CPU's.
    weight = criterion.classifier.weight
    weight.data.copy_(0.1 * torch.randn(weight.shape, device="cpu"))
    value = criterion.to(device)(X.to(device), Y.to(device))
    value.backward()
    return [value, criterion.classifier.weight.grad]


def maps(device):
    x, c = X.to(device) / 9, torch.tensor(-0.5).to(device)
    try:
        geometry.expmap0(x, -c)
    except ValueError:
        point = geometry.expmap0(x, c)
        normal = WrappedNormal(point[0], x[0], diagonal=x[0].abs() + 0.1, c=c)
        return [geometry.pairwise_distance(x, x, c), normal.log_prob(point) / 100]
    raise AssertionError("A positive curvature was accepted.")


def command(device, *arguments):
    try:
        main([*arguments, "--device", device])
    except SystemExit as stop:
        assert not stop.code, stop.code


def comparisons(device):
    random = np.random.RandomState(0)
    attributes = random.randn(25, 4)
    x = np.abs(3 + (attributes @ random.randn(4, 8))[:, None] + 0.2 * random.randn(25, 10, 8))
    np.savez("data.npz", features=x.reshape(-1, 8), labels=np.arange(250) // 10)
    np.savez("small.npz", features=x[:4].reshape(-1, 8), labels=np.arange(40) // 10)
    Path("a.json").write_text(json.dumps(dict(enumerate(attributes.tolist()))))
    episodes, answers = (
        "--ways 2 --queries 2 --episodes 4 --methods hdfa,protonet,simpleshot,whitened",
        [],
    )
    for line, key in (
        ("cil small.npz --steps 1 --epochs 1", "final_accuracy"),
        (f"fewshot data.npz {episodes}", "accuracy"),
        (f"openset data.npz {episodes}", "accuracy"),
        ("zeroshot data.npz --attributes a.json --methods hdfa,ridge,whitened", "t1"),
    ):
        command(device, *line.split(), "--set", "inner_steps=2", "--json", "out.json")
        answers.append([r[key] / 200 for r in json.loads(Path("out.json").read_text())["results"]])
    return answers


def service(device):
    np.savez("data.npz", features=X, labels=Y)
    changes = "--set", "probes=10", "--set", "inner_steps=2"
    command(device, "fit", "data.npz", "--out", "classifier.safetensors", *changes)
    command(device, "predict", "classifier.safetensors", "data.npz", "--out", "p.csv")
    command(device, "evaluate", "classifier.safetensors", "data.npz", "--json", "out.json")
    scores = json.loads(Path("out.json").read_text())
    return [np.loadtxt("p.csv", delimiter=",", skiprows=1)[:, 2], scores["accuracy"] / 100]


CASES = (
    *(classifier, many_classes, first_release, plugin, plugin_as_in_the_paper),
    *(plugin_at_a_fault, images, by_default_there, draws_there),
    *(few_shot, zero_shot, head, loss, maps, comparisons, service),
)
# The package takes the same path on this device with float64 and without, so the stricter run,
# as on Apple's MPS, stands for plain CUDA too.
MODES = ("mps", "autocast")


def answers(case, device):
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
        found = case(device)
    return [np.asarray(x.detach().float().cpu() if torch.is_tensor(x) else x) for x in found]


def report(cases, device, contexts):
    """Each run's largest difference from the CPU's answers, or its traceback."""
    found = {}
    for case in cases:
        expected = answers(case, "cpu")
        for mode, context in contexts.items():
            try:
                with context():
                    pairs = zip(answers(case, device), expected, strict=True)
                found[f"{case.__name__} {mode}"] = float(
                    np.max([np.abs(a - b).max() for a, b in pairs])
                )
            except Exception:
                found[f"{case.__name__} {mode}"] = traceback.format_exc()
    return found


if __name__ == "__main__":
    from benchmarks.cost import emulated_device
    from hdfa_plugins.learn2learn import _few_shot
    from tests.devices import emulated_autocast  # noqa: F401

    _few_shot.VALIDATION_EPISODES = 4  # Emulation is slow.

    @contextlib.contextmanager
    def emulated(mode):
        emulated_device.NO_FLOAT64 = mode == "mps"
        cast = torch.autocast("emu", torch.bfloat16, mode == "autocast", cache_enabled=False)
        with emulated_device.Emulated(), cast:
            yield

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        chosen = [case for case in CASES if case.__name__ in sys.argv[1:] or not sys.argv[1:]]
        print(json.dumps(report(chosen, "emu", {m: lambda m=m: emulated(m) for m in MODES})))

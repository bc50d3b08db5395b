"""The comparisons start from a user's weights, and follow a user's order of classes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from hdfa_plugins.experiments import backbones
from hdfa_plugins.experiments.episodic import pretraining
from hdfa_plugins.experiments.incremental import recipes as incremental_recipes
from tests.cli.test_commands import hdfa

COLOURS = np.random.RandomState(0).permutation(np.indices((3, 3, 3)).reshape(3, -1).T * 100 + 20)


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Classes of one colour each, for a backbone of one convolution that must not be trained."""
    monkeypatch.chdir(tmp_path)
    for module, name in ((incremental_recipes, "train_base"), (pretraining, "train")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("a network was trained"))
    tiny = {"multiscale": lambda: backbones.Backbone(nn.Sequential(nn.Conv2d(3, 3, 1)), 3)}
    monkeypatch.setattr(backbones, "_FROM_SCRATCH", tiny)
    for name, gain in (("sees", 1.0), ("blind", 0.0)):
        weight = gain * torch.eye(3)[..., None, None]
        save_file(
            {"layers.0.weight": weight, "layers.0.bias": torch.ones(3)}, f"{name}.safetensors"
        )

    def write(classes):
        for k, colour in enumerate(COLOURS[:classes]):
            (folder := tmp_path / "images" / f"c{k}").mkdir(parents=True)
            for copy in range(5):
                Image.new("RGB", (16, 16), tuple(colour + copy)).save(folder / f"{copy}.png")
        return tmp_path / "images"

    return write


def results(*arguments):
    assert hdfa(*arguments, "--size", 16, "--json", "out.json") == 0
    return json.loads(Path("out.json").read_text())["results"]


@pytest.mark.parametrize("base", [2, 4])
def test_cil_fits_a_head_to_the_given_backbone(base, images):
    options = (
        "cil",
        images(6),
        "--base",
        base,
        "--steps",
        1,
        "--epochs",
        1,
        "--methods",
        "naive,ncm",
    )
    sees, blind = (results(*options, "--weights", f"{n}.safetensors") for n in ("sees", "blind"))
    assert [own["accuracies"][0] for own in sees] == [100, 100]
    assert max(own["accuracies"][0] for own in blind) == pytest.approx(100 / base)


@pytest.mark.parametrize("command", ["fewshot", "openset"])
def test_episodes_use_the_given_backbone(command, images):
    options = [command, images(25), "--ways", 2, "--queries", 2, "--episodes", 4]
    options += ["--methods", "protonet", "--weights"]
    sees, blind = (results(*options, f"{name}.safetensors")[0] for name in ("sees", "blind"))
    assert (sees["accuracy"], blind["accuracy"]) == (100, 50)


def test_classes_arrive_in_the_given_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Classes a and b cannot be told apart, which shows once both have arrived.
    np.savez("x.npz", features=np.eye(3)[[0, 0, 1, 2]].repeat(5, 0), labels=sorted("abcd" * 5))
    found = []
    for order in ("abcd", "cadb"):
        (tmp_path / "order.txt").write_text("\n".join(order))
        options = "--base", 2, "--steps", 2, "--methods", "ncm", "--class-order", "order.txt"
        found.append(results("cil", "x.npz", *options)[0]["accuracies"])
    assert found == [pytest.approx([50, 200 / 3, 75]), [100, 100, 75]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cil", "x.npz", "--weights", "sees.safetensors"], "DATA holds features"),
        (["fewshot", "x.npz", "--weights", "sees.safetensors"], "DATA holds features"),
        (["cil", "images", "--weights", "sees.safetensors", "--recipe", "pretrained"], "local-dir"),
        (["cil", "images", "--steps", 1, "--weights", "none.safetensors"], "does not exist"),
        (["cil", "images", "--weights", "sees.safetensors", "--json", "sees.safetensors"], "input"),
        (["cil", "images", "--class-order", "none.txt"], "does not exist"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, images):
    images(4)
    np.savez("x.npz", features=np.eye(8), labels=np.arange(8) // 2)
    assert message in hdfa(*arguments)

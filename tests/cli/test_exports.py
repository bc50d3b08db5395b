"""What is exported loads elsewhere, and answers as the original does."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from avalanche.models import IncrementalClassifier
from PIL import Image
from torch import nn

from hdfa_plugins import HDFA, Predictor, Settings
from hdfa_plugins.service.onnx_export import _recipe
from tests.avalanche.support import blobs, classic, mlp, naive, quick
from tests.cli.test_commands import hdfa


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_shot(random):
    return HDFA(), random.normal(size=(3, 4)), np.arange(3)


def one_shot_of_the_papers_engine(random):
    return HDFA(Settings(estimator="local")), *one_shot(random)[1:]


def tiny(random):
    return HDFA(), 1e-60 * random.normal(size=(12, 4)), np.arange(12) % 3


def unix_times_tails_and_modes(random):
    y = np.arange(300) % 3
    modes = 5 * random.choice([-1, 1], 300) * (1 + y) + random.normal(size=300)
    times = 1.7e9 + 40 * y + 10 * random.normal(size=300)
    return HDFA(), np.c_[times, modes, np.exp(2 * random.normal(size=300) + y)], y


@pytest.mark.parametrize(
    "make", [one_shot, one_shot_of_the_papers_engine, tiny, unix_times_tails_and_modes]
)
def test_onnxruntime_gives_predicts_answers(make):
    model, x, y = make(np.random.default_rng(0))
    model.fit(x, y).save("m")
    assert hdfa("export", "m") == 0
    session = onnxruntime.InferenceSession("classifier.onnx")
    doubles = session.get_inputs()[0].type == "tensor(double)"
    assert doubles == (make in (tiny, unix_times_tails_and_modes))
    assert json.loads(session.get_modelmeta().custom_metadata_map["format_version"]) == 1 + doubles
    logits, unknown = session.run(None, {"features": x.astype("f8" if doubles else "f4")})
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), model.predict_proba(x), atol=1e-3)
    np.testing.assert_allclose(unknown, model.unknown_score(x), atol=1e-2)


def by_the_manual(image, recipe):
    resize, crop = (np.broadcast_to(recipe[key], 2) for key in ("resize", "crop"))
    size, mode = np.array(image.size[::-1]), recipe.get("mode")
    if mode != "squash":
        scaled = size * (min if mode == "border" else max)(resize / size)
        resize = scaled.round() if mode else scaled
    image = image.resize([int(n) for n in resize[::-1]], Image.Resampling[recipe["filter"].upper()])
    canvas = Image.new("RGB", crop[::-1].tolist(), tuple(recipe.get("fill", [0] * 3)))
    spare = np.array(image.size) - crop[::-1]
    canvas.paste(image, [-round(n / 2) if n > 0 else -n // 2 for n in spare.tolist()])
    return np.asarray(canvas, np.float32).transpose(2, 0, 1) / 255


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("shape", [(32, 32), (24, 40)])
@pytest.mark.parametrize("given", [(50, 91), (77, 45)])
def test_the_recipe_prepares_images_as_timm_does(mode, shape, given):
    config = {"input_size": (3, *shape), "crop_pct": 0.875, "crop_mode": mode}
    config |= {"interpolation": "bicubic", "mean": (0.4, 0.5, 0.6), "std": (1, 1, 1)}
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*given, 3), np.uint8))
    expected = (
        timm.data.create_transform(**config)(image).numpy() + np.c_[[0.4, 0.5, 0.6]][..., None]
    )
    np.testing.assert_allclose(by_the_manual(image, _recipe(config, None)), expected, atol=1e-5)


FRESH = """
import sys, torch
from torch import nn
from hdfa_plugins import Predictor
network = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 2))
predictor, x = Predictor.load("p.safetensors", network), torch.load("x.pt")
torch.save((predictor(x), predictor.is_unknown(x, 0.3)), "answers.pt")
assert "avalanche" not in sys.modules
"""


def test_the_plugins_predictor_exports_and_loads_in_a_fresh_process():
    plugin, x = quick(), blobs(seed=1).tensors[0]
    naive(mlp(), plugin).train(classic().train_stream)
    predictor, batch = plugin.predictor(), ({0: torch.export.Dim("batch")},)
    assert predictor.anchor is not None
    expected = predictor(x).detach()
    program = torch.export.export(predictor, (x[:4],), dynamic_shapes=batch)
    torch.testing.assert_close(program.module()(x), expected, atol=1e-3, rtol=0)
    torch.onnx.export(program, f="p.onnx", input_names=["x"], verbose=False)
    (logits,) = onnxruntime.InferenceSession("p.onnx").run(None, {"x": x.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-2)

    predictor.save("p.safetensors")
    torch.save(x, "x.pt")
    subprocess.run([sys.executable, "-c", FRESH], check=True)
    torch.testing.assert_close(torch.load("answers.pt"), (expected, predictor.is_unknown(x, 0.3)))
    with pytest.raises(ValueError, match="another network"):
        Predictor.load(Path("p.safetensors"), nn.Sequential(*mlp()[1:], nn.Linear(10, 3)))


def test_an_empty_predictor_takes_a_state_dict_whose_head_has_grown():
    plugin, x = quick(), blobs(seed=1).tensors[0]
    naive(mlp(IncrementalClassifier(16)), plugin).train(classic().train_stream)
    empty = Predictor(mlp(IncrementalClassifier(16)), "2")
    empty.load_state_dict(plugin.predictor().state_dict())
    assert torch.equal(empty(x), plugin.predictor()(x))

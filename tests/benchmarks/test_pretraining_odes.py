"""The training of the pretrained ODEs, at a tiny size."""

import sys

import torch
from PIL import Image
from safetensors.torch import load_file

from benchmarks.pretraining import __main__ as command
from benchmarks.pretraining import sources
from benchmarks.pretraining.objectives import task_loss
from benchmarks.pretraining.sources import Source
from benchmarks.pretraining.tasks import Tasks
from benchmarks.pretraining.training import estimator_with, train
from hdfa_plugins.core.estimators.pretrained import PretrainedODEs


def blobs(*_):
    y = torch.arange(50).repeat_interleave(40)
    return 0.4 * torch.randn(50, 110)[y] + torch.randn(2000, 110), y


def test_training_moves_every_ode_and_lowers_the_loss():
    made = Tasks({Source("blobs"): blobs()})
    tasks = [made[index] for index in (0, 1, 2, 3, 5, 9)]
    trained = train(tasks, 60, seed=0)
    assert [name for name, ode in trained.named_children() if not ode.write.weight.any()] == []
    before, after = (
        sum(task_loss(estimator_with(odes, task.kind, True, True), task, True) for task in tasks)
        for odes in (PretrainedODEs(), trained)
    )
    assert after < before


def test_no_class_on_which_a_published_cell_is_tested_trains_anything(tmp_path, monkeypatch):
    splits = {"train": ["n1", sources.TESTED_ELSEWHERE[0], "n2"], "val": ["n3"], "test": ["n4"]}
    (lists := tmp_path / "splits" / "mini-imagenet").mkdir(parents=True)
    for shade, name in enumerate(name for names in splits.values() for name in names):
        (folder := tmp_path / "mini-imagenet" / name).mkdir(parents=True)
        Image.new("L", (8, 8), shade).save(folder / "image.png")
    for part, names in splits.items():
        (lists / f"{part}.csv").write_text(
            "filename,label\n" + "".join(f"a.jpg,{n}\n" for n in names)
        )
    monkeypatch.setattr(sources, "UNPACKED", tmp_path)
    assert sources.mini_imagenet(tmp_path)[0][:, 0, 0, 0].tolist() == [0, 2]
    data_sets = {name.split("-")[0] for name in sources.FEATURES}
    assert data_sets == {"mini", "omniglot", "banking", "clinc"}


def test_the_command_writes_weights_and_keeps_its_features(tmp_path, monkeypatch):
    made, weights = [], tmp_path / "weights.safetensors"
    features = {"blobs": lambda _: made.append(1) or blobs()}
    changes = {"CACHE": tmp_path, "SHARD": 6, "FEATURES": features, "WEIGHTS": weights}
    for name, value in (changes | {"SOURCES": [Source("blobs")]}).items():
        monkeypatch.setattr(command, name, value)
    monkeypatch.setattr(sys, "argv", f"_ {tmp_path} --tasks 6 --steps 8 --jobs 1".split())
    threads = torch.get_num_threads()
    for _ in range(2):
        command.main()
    torch.set_num_threads(threads)
    PretrainedODEs().load_state_dict(stored := load_file(weights))
    assert stored["classes.write.weight"].any() and made == [1]

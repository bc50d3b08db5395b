"""The shipped flows' training, at a tiny size."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.shipped import objectives, sources, steps
from benchmarks.shipped.tasks import Tasks
from benchmarks.shipped.training import train
from hdfa_plugins.core.estimators.flows import SharedFlows


def test_training_moves_every_flow_and_lowers_the_loss():
    y = torch.arange(50).repeat_interleave(40)
    made = Tasks({"banking-minilm": (0.4 * torch.randn(50, 110)[y] + torch.randn(2000, 110), y)})
    tasks = [made[index] for index in (0, 1, 2, 3, 5, 9)]
    trained = train(tasks, 48, seed=0)
    assert [name for name, flow in trained.named_children() if not flow.write.weight.any()] == []
    before, after = (
        sum(objectives.readout_loss(f, objectives.case_of(f, task, True, True)) for task in tasks)
        for f in (SharedFlows(), trained)
    )
    assert after < before


def test_the_test_classes_of_the_episodes_train_nothing(tmp_path):
    (tmp_path / "splits").mkdir()
    for name, tested in (("cifar-fs", "b"), ("fc100", "d")):
        split = {"train": [n for n in "dcba" if n != tested], "val": [], "test": [tested]}
        (tmp_path / "splits" / f"{name}.json").write_text(json.dumps(split))
    np.savez(tmp_path / "cifar-pixels.npz", features=np.eye(4), labels=np.arange(4))
    assert sources.load("cifar-pixels", tmp_path, tmp_path)[1].tolist() == [0, 2]


def test_the_command_makes_weights_from_tasks_that_it_has_kept(tmp_path, monkeypatch):
    y = torch.arange(50).repeat_interleave(40)
    made = Tasks({"banking-minilm": (0.4 * torch.randn(50, 110)[y] + torch.randn(2000, 110), y)})
    for name, value in {"CACHE": tmp_path, "SHARD": 6, "_tasks": lambda _: made}.items():
        monkeypatch.setattr(steps, name, value)
    steps.make_tasks(0, tmp_path)
    steps.make_weights(6, 8, tmp_path / "weights.safetensors")
    SharedFlows().load_state_dict(weights := load_file(tmp_path / "weights.safetensors"))
    assert any(t.any() for name, t in weights.items() if name.endswith("write.weight"))

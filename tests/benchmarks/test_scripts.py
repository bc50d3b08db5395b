"""Each script writes its pages from generated data, with its constants made small."""

import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import timm
import torch
from torch import nn

from benchmarks import pages
from benchmarks.catalogue import SCRIPTS
from benchmarks.cost import jobs, timing, workloads
from benchmarks.elsewhere.graph_networks import Training
from benchmarks.gain import mechanisms, parts, recovery_trial
from benchmarks.incremental import against_freezing, layers, models
from benchmarks.published import overview
from hdfa_plugins.core import settings as presets
from hdfa_plugins.core.estimators.pretrained import CLASS_STATE, TASK_STATE
from hdfa_plugins.core.settings import unused_fields
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.backbones import Backbone
from hdfa_plugins.experiments.episodic import comparison as episodes
from hdfa_plugins.experiments.incremental import recipes as incremental_recipes
from hdfa_plugins.experiments.incremental.methods import METHODS
from hdfa_plugins.experiments.training import Schedule
from hdfa_plugins.experiments.variants import Variant
from tests.benchmarks import tiny_data

ONE_EPOCH = Schedule(1, 0.01, 256)
FEATURES = replace(incremental_recipes.FEATURES, step=ONE_EPOCH, stretches=False)
CLINC = {"clinc": "clinc150-minilm"}
SMALL_SETUP = against_freezing.SETUPS["scratch"]._replace(
    model=partial(against_freezing._mlp, tiny_data.DIM, 6), epochs=1, base=4, classes=6, samples=10
)


TINY_RECIPE = incremental_recipes.Recipe("small", ONE_EPOCH, ONE_EPOCH, size=8)
TINY_PAIR = layers.Pair(
    partial(models.perceptron, 4),
    lambda data: (torch.randn(400, 4).__getitem__, torch.arange(400) % 20),
    *(5, 4, 2, 1),
)


class TinyModel(nn.Sequential):
    def __init__(self):
        super().__init__(*models.perceptron(4)[:-1])


class From(NamedTuple):
    """A new value that is made `of` the old one."""

    of: Callable


def stand_in_counts():
    """Counting registers a device for the whole process, so tests/devices/test_counts.py has it."""
    return SimpleNamespace(
        Counts=None, count=lambda _: SimpleNamespace(launches=1, synchronisations=0, peak_bytes=1)
    )


def once_each(*steps, **_):
    return timing.measure(*steps, rounds=1)


TINY_NETWORKS = {
    "RESNET18S": {"cifar100-b50-adam": 30},
    "benchmarks.network_features.STAGES": (tiny_data.DIM,),
    "benchmarks.network_features.joined_stages": torch.clone,
    "benchmarks.network_features.trained_backbone": lambda *_: Backbone(
        nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU()), 8
    ),
}
TINY_TASKS = {
    "TABLES": ("letter",),
    "EMBEDDINGS": ("atis-minilm",),
    "SETS": CLINC,
    "SPLITS": ["FC100"],
    "EPISODES": 2,
    "PLUGIN_CELLS": {"No exemplars": [("scratch", 2, 0)]},
    "_SEEDS": 2,
    "_TRAINING": 1,
    "_CLASS_COUNTS": (3, 4),
    "_DIM": 8,
    "RESNET18S": {"any": 30},
    "network_features": lambda data, *_: read_features(data / "clinc150-minilm.npz"),
    "_word_counts": lambda data: read_features(data / "suite" / "letter.npz"),
    "_regimes": From(lambda own: lambda found, seeds: list(own(found, 1))[::3]),
}
# A script's options, and the names to replace: its own, or another module's by their whole path.
TINY = {
    "cost.counts": ("", {}),
    "cost.speed": (
        "",
        {
            "measure": once_each,
            "DIM": 8,
            "Episodes": partial(workloads.Episodes, dim=8, inner_steps=1),
            "loss_step": lambda kind, _, **more: workloads.loss_step(kind, 3, **more),
            "benchmarks.cost.jobs.fit": lambda device, n=0, fit=jobs.fit, **_: fit(device, 3),
        },
    ),
    "cost.plugin_cost": (
        "",
        {"ROUNDS": 1, "BACKBONE": "small", "CLASSES": 4, "WIDTHS": [4], "REMEMBERED": 8},
    ),
    "cost.scaling": (
        "",
        {
            "COUNTS": (3, 4, 5, 6),
            "DIM": 4,
            "in_processes": lambda run, jobs, _: [run(*job) for job in jobs],
            "METHODS": From(lambda own: {name: own[name] for name in ("HDFA", "LDA")}),
        },
    ),
    "episodes.zeroshot": (
        "",
        {"run_zero_shot": From(lambda run: partial(run, methods=["hdfa", "whitened"]))},
    ),
    "episodes.fewshot": ("--episodes 2", {"SPLITS": ["FC100"]}),
    "episodes.transductive": (
        "--episodes 2",
        {"SPLITS": ["FC100"], "KINDS": {"skewed": (2.0, False)}},
    ),
    "episodes.domains": (
        "--episodes 2",
        {
            "PAIRS": {"CIFAR-FS": ["Omniglot", "CIFAR-FS"]},
            "QUERIES": 1,
            "extract_features": lambda images, *_, **__: SimpleNamespace(
                features=images.decode(2).flatten(1)[:, : tiny_data.DIM].float()
            ),
        },
    ),
    "episodes.any_support": (
        "",
        {
            "SUPPORTS": {"1, 2": [1, 2]},
            "CLASSES_DRAWN": 2,
            "SETS": ["FC100"],
            "SHOTS": [1],
        },
    ),
    "episodes.omniglot": (
        "--episodes 2 --seeds 1",
        {
            "WAYS": 3,
            "PRETRAINING": 1,
            "TUNING": 1,
            "VALIDATING": 4,
            "hdfa_plugins.learn2learn._learner.FINE_TUNING_STEPS": 1,
        },
    ),
    "classifier.suite": (
        "--jobs 1",
        {"TABLES": ("letter",), "EMBEDDINGS": ("atis-minilm",), "REGIMES": ("5",), "SEEDS": [0]},
    ),
    "classifier.few_samples": (
        "--jobs 1",
        {
            "TITLES": {"clinc": "CLINC150"},
            "SEEDS": [0],
            "VARIANTS": From(lambda own: {name: own[name] for name in list(own)[::4]}),
            "split_tasks": partial(episodes.split_tasks, episodes=2),
            "benchmarks.classifier.scarce.DRAWS": 1,
            "benchmarks.classifier.scarce._tables": From(
                lambda own: lambda r: {"iris": own(r)["iris"]}
            ),
        },
    ),
    "classifier.own_features": ("", TINY_NETWORKS),
    "gain.ablation": (
        "",
        {
            "MECHANISMS": From(lambda own: list({m.stage: m for m in own}.values())),
            "OF_THE_PLUGIN": From(lambda own: own[:1]),
            "benchmarks.incremental.against_freezing.SETUPS": {"scratch": SMALL_SETUP},
            "benchmarks.incremental.against_freezing.TESTED": 5,
            "benchmarks.episodes.omniglot.WAYS": 3,
            "benchmarks.episodes.omniglot.VALIDATING": 4,
            **{
                f"benchmarks.gain.ablation_tasks.{name}": value
                for name, value in TINY_TASKS.items()
            },
        },
    ),
    "elsewhere.reverse_mapping": ("", {"STEPS": 1}),
    "elsewhere.graphs": (
        "--graph disease --runs 2",
        {
            "CANDIDATES": From(
                lambda own: {n: [Training(c[0].strength, epochs=1)] for n, c in own.items()}
            )
        },
    ),
    "elsewhere.classification": (
        "",
        {"SIZE": 8, "EPOCHS": 1, "EVERY": 10, "TRAIN": 4, "VALIDATION": 2, "SEEDS": 2},
    ),
    "gain.closed_forms": (
        "",
        {"SCALES": [1], "CURVATURES": [-1.0], "BATCHES": 2, "HARD_NEGATIVES": [8]},
    ),
    "gain.curvature": (
        "",
        {"DIMENSIONS": [4], "SEEDS": 2, "EPOCHS": 1, "RATES": (0.1, 0.1), "SCALES": [3.0]},
    ),
    "gain.recovery": (
        "--seeds 1 --steps 1",
        {
            "run_recovery": partial(recovery_trial.run_recovery, distributions=5),
            "benchmarks.gain.recovery_trial._TUNING_SETS": 20,
            "benchmarks.gain.recovery_trial._VALIDATION_SETS": 2,
        },
    ),
    "gain.parts": (
        "--seeds 2 --jobs 1",
        {
            "PARTS": parts.PARTS[:1],
            "TASKS": {"arriving": (("letter",), 5), "episodes": (("CIFAR-FS",), 1)},
            "EPISODES": 2,
            "FEATURES": FEATURES,
        },
    ),
    "incremental.baseline_settings": (
        "",
        {"WIDTH": 16, "benchmarks.classifier.scarce.SETS": CLINC},
    ),
    "incremental.strategies": (
        "",
        {"STRATEGIES": ["Replay"], "SIZES": (3, 2), "PER_CLASS": 8, "SEEDS": 2},
    ),
    "incremental.against_freezing": (
        "--seeds 1 --jobs 1",
        {
            "SETUPS": {"scratch": SMALL_SETUP},
            "HARD": {},
            "STEPS": [2],
            "EXEMPLARS": [0],
            "TESTED": 5,
        },
    ),
    "incremental.cil": (
        "--seeds 1 --jobs 1",
        {"SETS": CLINC, "NAMES": ["ncm"], "FEATURES": FEATURES},
    ),
    "incremental.recipes": (
        "",
        {
            "BASE": 38,
            "STEPS": 1,
            "RATES": [0.01],
            "SMALL": TINY_RECIPE,
            "BASE_TRAINING": From(
                lambda own: {
                    name: replace(TINY_RECIPE, virtual_classes=recipe.virtual_classes)
                    for name, recipe in own.items()
                }
            ),
            "LATER_STEPS": {
                "Rotated": replace(TINY_RECIPE, virtual_classes="rotations", virtual_steps=True)
            },
            "STARTS": {"E0": (38, 0, 1)},
            "PRECISIONS": ["bfloat16"],
            "hdfa_plugins.experiments.incremental.methods.LEAST_STEPS": 1,
            "hdfa_plugins.experiments.weights.make_backbone": lambda *_, **__: tiny_data.backbone(),
            "hdfa_plugins.experiments.backbones._FROM_SCRATCH": {"small": tiny_data.backbone},
            "hdfa_plugins.experiments.training._CPU_BFLOAT16": ["cpu_name"],
        },
    ),
    "incremental.layers": ("--seeds 1 --jobs 1", {"PAIRS": {"Tiny": TINY_PAIR}}),
    "incremental.lora": (
        "--seeds 1 --jobs 1",
        {"PAIRS": {"Tiny": TINY_PAIR}, "RATES": {"hdfa": (0.01,), "gaussian": (0.01, 0.02)}},
    ),
    "episodes.layers": (
        "--episodes 2",
        {
            "PAIRS": {"Tiny": TINY_PAIR._replace(model=TinyModel, epochs=0)},
            "CLASSES": (5, 5, 5),
            "SHOTS": (1,),
            "CHOOSING": 2,
        },
    ),
    "published.overview": (
        "--only fc100,1-shot,protonet",
        {"_PLAN": replace(overview._PLAN, trial=True)},
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    tiny_data.write(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture
def small(monkeypatch, tmp_path):
    """What all scripts share: their folders, few steps of meta-training, and no download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    monkeypatch.setitem(sys.modules, "benchmarks.cost.counting", stand_in_counts())
    monkeypatch.setattr("hdfa_plugins.learn2learn._few_shot.VALIDATION_EPISODES", 2)
    monkeypatch.setattr("hdfa_plugins.episodic.thresholds._CLASSES", 10)
    for preset in (presets.PAPER, presets.PAPER_FEW_SHOT):
        monkeypatch.setitem(preset, "meta_steps", 1)
        monkeypatch.setitem(preset, "inner_steps", 1)
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **more: create(name, **more))
    with patch.dict(METHODS):  # Some scripts add methods of their own.
        yield


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.module)
def test_a_script_writes_its_pages(script, data, small, monkeypatch, tmp_path):
    module, (options, changes) = importlib.import_module(script.name), TINY[script.module]
    for name, value in changes.items():
        home, _, name = name.rpartition(".")
        owner = importlib.import_module(home) if home else module
        monkeypatch.setattr(
            owner, name, value.of(getattr(owner, name)) if isinstance(value, From) else value
        )
    monkeypatch.setattr(sys, "argv", ["", *[str(data)] * script.takes_data, *options.split()])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", module.__spec__, raising=False)
    module.main()
    page = (tmp_path / f"{script.page}.md").read_text()
    assert re.search(r"^\|.*\d", page, re.MULTILINE) and str(data) not in page
    assert f"python -m {script.name}" in page


@pytest.mark.parametrize(("task", "owner"), [("incremental", "plugin"), ("fewshot", "episodes")])
@pytest.mark.parametrize("row", parts.PARTS, ids=lambda row: row[0])
def test_each_part_differs_from_its_control_in_settings_that_act(row, task, owner):
    for of_paper, pair in enumerate(row[2:]):
        if pair:
            part, control = (Variant(bool(of_paper), own).settings(task, 0) for own in pair)
            changed = {name for name, _ in vars(part).items() ^ vars(control).items()}
            assert changed
            assert not changed & unused_fields(part, owner).keys()


def test_each_guard_of_the_ablation_names_a_test_and_each_mechanism_can_be_switched_off():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert [test for *_, test in mechanisms.GUARDS if f"def {test}(" not in tests] == []
    states = {*CLASS_STATE, *TASK_STATE}
    for mechanism in (*mechanisms.MECHANISMS, *mechanisms.OF_THE_PLUGIN, *mechanisms.SHORTCUTS):
        assert getattr(mechanism.off, "keywords", {}).keys() <= states
        with mechanism.off():  # A patch fails if its target is gone.
            pass

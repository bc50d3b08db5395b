"""The learners read a backbone's earlier layers, where those help."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Subset

from hdfa_plugins import Settings
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.compare import compare_episodes
from hdfa_plugins.learn2learn import (
    FewShotLearner,
    FewShotTasks,
    OpenSetTasks,
    ZeroShotLearner,
    ZeroShotTasks,
)
from tests.learn2learn.support import ATTRIBUTES, DIM, Blobs, quick, three


def bottleneck():
    """Its output has lost most of what its earlier layers hold."""
    with seeded(0):
        return nn.Sequential(nn.Linear(DIM, 24), nn.Linear(24, 20), nn.Linear(20, 3))


def denoiser():
    """Its first layers hold 200 columns of loud noise, which the last one drops."""
    layers = nn.Linear(DIM + 200, DIM + 200), nn.Linear(DIM + 200, DIM)
    for layer in layers:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


@pytest.fixture(scope="module")
def tasks():
    return three(OpenSetTasks, 1)


@pytest.fixture(scope="module")
def learners(tasks):
    return [FewShotLearner(bottleneck(), layers=own).fit(*tasks[:2]) for own in ("auto", [])]


def test_earlier_layers_restore_what_the_last_has_lost(learners, tasks):
    joined, last = learners
    assert joined.layers in (["1"], ["0", "1"]) and last.layers == []
    assert joined.evaluate(tasks[2]).accuracy > last.evaluate(tasks[2]).accuracy + 15
    assert not any(module._forward_hooks for module in joined._encoder.backbone.modules())


def test_so_they_do_for_zero_shot(tmp_path):
    tasks = three(ZeroShotTasks, ATTRIBUTES)
    joined, last = (ZeroShotLearner(bottleneck(), layers=own) for own in ("auto", []))
    score = joined.fit(*tasks[:2]).evaluate(tasks[2]).t1
    assert score > last.fit(*tasks[:2]).evaluate(tasks[2]).t1 + 20
    joined.save(tmp_path / "learner")
    assert ZeroShotLearner.load(tmp_path / "learner", bottleneck()).evaluate(tasks[2]).t1 == score


def test_layers_that_validate_worse_are_left_out_unless_they_are_named():
    data = Blobs()
    data.x = torch.cat([data.x, 10 * torch.randn(len(data), 200)], 1)
    train, validation, _ = three(FewShotTasks, 1, data=data)
    assert FewShotLearner(denoiser()).fit(train, validation).layers == []
    assert FewShotLearner(denoiser(), layers=["0"]).fit(train, validation).layers == ["0"]


def test_a_head_takes_the_backbones_output_alone(learners, tasks, tmp_path):
    (joined, last), episode, backbone = map(copy.deepcopy, learners), tasks[2][0], bottleneck()
    for learner in (joined, last):
        learner.calibrate(tasks[2], 0.1)
    joined.save(tmp_path / "learner")
    loaded, found = FewShotLearner.load(tmp_path / "learner", bottleneck()), []
    for head in (last.head(), joined.head(), loaded.head()):
        head.fit_(backbone(episode.support), episode.support_labels)
        found.append((head(query := backbone(episode.query)), head.unknown_score(query)))
    assert_close(found[1:], found[:1] * 2, atol=1e-3, rtol=1e-3)
    assert loaded.layers == joined.layers
    assert_close(*(own.evaluate(tasks[2]).unknown_scores for own in (loaded, joined)))


def test_meta_training_reads_layers_only_if_they_are_named(tasks):
    assert FewShotLearner(bottleneck(), quick()).fit(*tasks[:2]).layers == []
    named = FewShotLearner(bottleneck(), quick(), layers=["1"]).fit(*tasks[:2], backbone_lr=1e-4)
    assert named.evaluate(tasks[2]).accuracy > 70
    with pytest.raises(ValueError, match=r"layers=\[\]"):
        named.head()
    paper = ZeroShotLearner(bottleneck(), Settings.paper_zero_shot(meta_steps=1))
    assert paper.fit(*three(ZeroShotTasks, ATTRIBUTES)[:2]).layers == []


def test_a_fit_that_fails_leaves_the_earlier_one_whole(learners, tasks):
    learner, broken = copy.deepcopy(learners[0]), Blobs()
    broken.x[::5] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        learner.fit(*three(OpenSetTasks, 1, data=broken)[:2])
    assert learner.evaluate(tasks[2]).accuracy == learners[0].evaluate(tasks[2]).accuracy


def test_a_learner_of_version_3_reads_no_layers(learners, tasks, tmp_path):
    learners[1].save(path := tmp_path / "learner")
    with safe_open(path, "pt") as file:
        header = file.metadata()
    metadata = {k: v for k, v in json.loads(header["metadata"]).items() if k != "layers"}
    save_file(load_file(path), path, header | {"version": "3", "metadata": json.dumps(metadata)})
    assert FewShotLearner.load(path, bottleneck()).layers == []


def test_wrong_layers_are_refused(learners, tasks, tmp_path):
    with pytest.raises(ValueError, match="list of submodule names"):
        FewShotLearner(bottleneck(), layers="1")
    for backbone in (bottleneck(), None):
        with pytest.raises(ValueError, match="'layer9' of layers= does not exist"):
            FewShotLearner(backbone, layers=["layer9"]).fit(*tasks[:2])
    learners[0].save(tmp_path / "learner")
    with pytest.raises(ValueError, match="keeps its own layers"):
        FewShotLearner.load(tmp_path / "learner", bottleneck(), layers=[])


class Texts(nn.Module):
    """It tokenises for itself, and pads to the longest text of each batch."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
        self.bert = hf.BertModel(hf.BertConfig(vocab_size=128, num_hidden_layers=3, **sizes))

    def forward(self, texts):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(list(t.encode())) for t in texts], True)
        tokens = self.bert(ids, attention_mask=(ids > 0).long()).last_hidden_state
        return (tokens * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, keepdim=True)


def test_a_texts_answer_does_not_depend_on_the_padding():
    data = [(chr(65 + k) * (2 + n) + "x" * (n % 3), k) for k in range(12) for n in range(5)]
    parts = Subset(data, range(30)), Subset(data, range(30, 60))
    train, validation = (FewShotTasks(part, ways=3, episodes=6) for part in parts)
    learner = FewShotLearner(Texts(), layers=["bert.encoder.layer.0"]).fit(train, validation)
    alone, padded = (
        learner.predict(["AA", "BBB"], [0, 1], query).logits[0]
        for query in (["AB"], ["AB", "C" * 20])
    )
    assert_close(alone, padded, atol=1e-3, rtol=1e-3)


def test_a_comparison_gives_all_methods_the_learners_layers(learners, tasks):
    joined, last = (
        compare_episodes(bottleneck(), tasks, methods=["hdfa", "whitened"], layers=own)["accuracy"]
        for own in ("auto", [])
    )
    assert joined["hdfa"] == pytest.approx(learners[0].evaluate(tasks[2]).accuracy, abs=0.6)
    assert (joined > last + 15).all()

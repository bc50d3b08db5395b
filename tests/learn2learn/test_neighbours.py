"""Tasksets and backbones beside the usual ones."""

import copy
from concurrent.futures import ThreadPoolExecutor

import learn2learn as l2l
import pytest
import torch
import transformers
from learn2learn.data import transforms as t
from torch import nn
from torch.utils.data import Subset, TensorDataset

from hdfa_plugins import Settings
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner, merit
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, HDFAHead
from hdfa_plugins.learn2learn._encoder import Encoder
from tests.learn2learn.support import DIM, quick, taskset, three

Y = torch.arange(10).repeat_interleave(20)
# Column 0 is the sample's number.
X = torch.cat([torch.arange(200.0)[:, None], torch.randn(200, 30, generator=torch.Generator())], 1)
NOISY = X + 0.05 * X.flip(0) * (torch.arange(31) > 0)


def repeat(task):
    return [l2l.data.DataDescription(sample.index) for sample in task for _ in range(3)]


def leaks(tasks):
    return sum(int(torch.isin(e.query[:, 0], e.support[:, 0]).sum()) for e in tasks)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_copies_that_a_transform_makes_are_not_queries(place):
    data = l2l.data.MetaDataset(TensorDataset(X, Y))
    steps = [t.NWays(data, 3), t.KShots(data, 6), t.LoadData(data)]
    steps.insert(place + 1, repeat if place < 2 else lambda task: [*task, *task])
    tasks = FewShotTasks(l2l.data.Taskset(data, steps), shots=2, episodes=20)
    assert leaks(tasks) == 0
    assert all(len(e.support[:, 0].unique()) == 6 for e in tasks)


def test_the_users_transforms_keep_their_order():
    data, seen = l2l.data.MetaDataset(TensorDataset(X, Y)), []

    def note(task):
        seen.append(len(task))
        return task

    steps = [t.NWays(data, 3), note, t.KShots(data, 4), note, t.LoadData(data)]
    FewShotTasks(l2l.data.Taskset(data, steps))[0]
    assert seen[:2] == [60, 12]


@pytest.mark.parametrize(
    ("source", "queries"),
    [
        (TensorDataset(NOISY, Y), TensorDataset(X, Y)),
        (Subset(TensorDataset(NOISY, Y), range(0, 200, 2)), TensorDataset(X, Y)),
        (TensorDataset(X, Y), TensorDataset(X.flip(0), Y.flip(0))),
    ],
)
def test_a_second_view_of_the_samples_leaks_nothing(source, queries):
    tasks = FewShotTasks(taskset(source), 5, queries=15, query_set=queries, episodes=10)
    assert leaks(tasks) == 0 and len(tasks[0].query) == 45


def test_a_view_that_is_too_small_is_refused_and_other_data_is_not():
    x = X[:, 1:]
    source = taskset(TensorDataset(x, Y))
    with pytest.raises(ValueError, match="needs 25"):
        FewShotTasks(source, 5, queries=20, query_set=TensorDataset(x + 0.01, Y))
    other = TensorDataset(torch.randn_like(x), Y)
    assert len(FewShotTasks(source, 5, queries=20, query_set=other)[0].query) == 60


class Packed(nn.Module):
    def __init__(self, pack):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.pack = nn.Linear(DIM, 12), nn.Linear(12, 3), pack

    def forward(self, x):
        return self.pack(self.head(features := self.body(x)), features)


def test_the_features_are_found_in_tuples_and_dicts():
    packs = [
        lambda a, b: b,
        lambda a, b: (a, b),
        lambda a, b: [b, a],
        lambda a, b: {"out": a, "z": b},
    ]
    tasks = three(FewShotTasks, 2, episodes=4)
    learners = [FewShotLearner(Packed(p), quick(meta_steps=0)).fit(*tasks[:2]) for p in packs]
    assert len({learner.evaluate(tasks[2]).accuracy for learner in learners}) == 1


def test_a_hugging_face_encoder_with_padding_is_fine_tuned():
    labels, lengths = torch.arange(18).repeat_interleave(6), torch.randint(3, 7, (108,))
    mask = (torch.arange(6) < lengths[:, None]).long()
    ids = (labels[:, None] + 1).where(torch.rand(108, 6) < 0.8, 19) * mask
    data = [
        ({"input_ids": a, "attention_mask": b}, int(y))
        for a, b, y in zip(ids, mask, labels, strict=True)
    ]
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    backbone = transformers.BertModel(config)
    train, validation, test = (
        FewShotTasks(taskset(Subset(data, range(108)), range(k, k + 6)), 2, episodes=5)
        for k in (0, 6, 12)
    )
    learner = FewShotLearner(backbone, quick()).fit(train, validation, backbone_lr=1e-3)
    assert len(learner.history.losses) == 2 and learner.evaluate(test).accuracy > 80
    episode = test[0]
    padded = {key: nn.functional.pad(value, (0, 3)) for key, value in episode.query.items()}
    logits = [
        learner.predict(episode.support, episode.support_labels, q).logits
        for q in (episode.query, padded)
    ]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_threads_leave_the_generator_and_the_modes_alone():
    tasks = three(FewShotTasks, 2, episodes=4)
    backbone = nn.Sequential(nn.Linear(DIM, DIM), nn.Dropout())
    learner, episode = FewShotLearner(backbone, quick(meta_steps=0)).fit(*tasks[:2]), tasks[2][0]
    torch.manual_seed(5)
    state, arguments = (
        torch.get_rng_state(),
        (episode.support, episode.support_labels, episode.query),
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: learner.predict(*arguments).logits, range(24)))
    assert torch.equal(torch.get_rng_state(), state) and backbone[1].training
    assert all(torch.equal(logits, found[0]) for logits in found)


def test_the_head_copies_and_takes_a_prototypical_classifiers_arguments():
    support, query = torch.randn(6, 8, requires_grad=True) * 2, torch.randn(4, 8)
    head = HDFAHead(support, [0, 1, 2] * 2, distance="cosine", normalize=True)
    assert torch.equal(copy.deepcopy(head)(query), head(query)) and head(query).requires_grad
    torch.testing.assert_close(head(9 * query), head(query), atol=1e-4, rtol=1e-4)
    assert head.double()(query.double()).dtype == torch.float64
    with pytest.raises(ValueError, match="distance of its own"):
        HDFAHead(distance=torch.cdist)


def test_the_metric_is_passed_by_where_lengths_tell_classes_apart(tmp_path):
    y = torch.arange(40).repeat_interleave(12)
    x = (y[:, None] * 7 % 40 - 19.5) * torch.ones(4) + 0.1 * torch.randn(480, 4)
    tasks = three(FewShotTasks, 2, data=TensorDataset(x, y))
    FewShotLearner().fit(*tasks[:2]).save(tmp_path / "learner")
    learner = FewShotLearner.load(tmp_path / "learner")
    plain = learner.evaluate(tasks[2]).accuracy
    learner._core.prior.clear()
    assert plain > 99 and plain > learner.evaluate(tasks[2]).accuracy + 2


def test_the_prior_ignores_directions_in_which_no_base_classes_differ():
    y, mixing = torch.arange(60).repeat_interleave(12), torch.linalg.qr(torch.randn(40, 40)).Q
    means = torch.nn.functional.pad(4 * torch.randn(60, 2), (0, 38))
    x = (means[y] + torch.randn(720, 40)) @ mixing
    core = EpisodicLearner(40, Settings.episodic())
    episodes = x.view(60, 12, 40)[40:].view(4, 5, 12, 40)
    batch = Batch(episodes[:, :, :1], episodes[:, :, 1:].flatten(1, 2), torch.arange(55) // 11)
    without = merit(core, [batch])
    core.prior.fit(x[:480], y[:480])
    assert merit(core, [batch]) > without + 0.05


def test_each_hugging_face_model_keeps_its_own_conventions():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(**sizes, image_size=8, patch_size=4)
    dino, images = transformers.Dinov2Model(config).eval(), torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(Encoder(dino)(images), dino(images).pooler_output)

    shape = {"conv_dim": (8,), "conv_kernel": (10,), "conv_stride": (10,)}
    config = transformers.Wav2Vec2Config(**sizes, **shape, feat_extract_norm="layer")
    voice, sound = Encoder(transformers.Wav2Vec2Model(config)), torch.randn(1, 200)
    padded = voice(
        {"input_values": sound, "attention_mask": (torch.arange(200) < 120)[None].long()}
    )
    torch.testing.assert_close(padded, voice({"input_values": sound[:, :120]}), atol=1e-4, rtol=0)

"""Tasksets with transforms of the user's own, varying shapes, and samples that are no tensors."""

import random

import learn2learn as l2l
import pytest
import torch
from learn2learn.data import transforms as t
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

from hdfa_plugins import Settings
from hdfa_plugins.compare import compare_episodes
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, OpenSetTasks, ZeroShotTasks
from hdfa_plugins.learn2learn._encoder import Encoder
from tests.learn2learn.support import ATTRIBUTES, DIM, TEST, TRAIN, VAL, Blobs, three

BLOBS = Blobs()
DATA = l2l.data.MetaDataset(BLOBS)
PARTS = [
    TensorDataset(BLOBS.x[own], BLOBS.rows[own]) for own in torch.arange(480).split([240, 120, 120])
]


def keeping(condition):
    def transform(description):
        description = description or [l2l.data.DataDescription(k) for k in range(len(DATA))]
        return [sample for sample in description if condition(sample.index)]

    return transform


@pytest.mark.parametrize("place", [0, 1])
def test_the_classes_and_samples_are_those_that_a_users_transform_lets_through(place):
    steps = [t.LoadData(DATA), t.NWays(DATA, 3), t.KShots(DATA, 4)]
    steps.insert(place, keeping(lambda index: index < 240 and index % 2))
    tasks = FewShotTasks(l2l.data.Taskset(DATA, steps))
    assert tasks.classes == tuple(TRAIN) and tasks.ways == 3
    assert sorted(BLOBS.indices(Encoder().classes(tasks)[0])) == list(range(1, 240, 2))


def test_tasksets_that_share_a_data_set_are_refused_only_if_they_overlap():
    def tasks(classes):
        draw = t.FusedNWaysKShots(DATA, 3, 4, filter_labels=list(classes))
        steps = [lambda description: draw(description), t.LoadData(DATA)]
        return FewShotTasks(l2l.data.Taskset(DATA, steps), episodes=8)

    learner = FewShotLearner().fit(tasks(TRAIN), tasks(VAL))
    assert len(learner._core.metric.class_means) == len(TRAIN)
    with pytest.raises(ValueError, match="overlap in 1 of"):
        learner.fit(tasks(TRAIN), tasks(range(19, 30)))


def test_a_transform_that_chooses_nothing_hides_no_sample():
    data = l2l.data.MetaDataset(
        TensorDataset(torch.arange(9000.0)[:, None], torch.arange(9000) % 3)
    )
    steps = [t.FusedNWaysKShots(data, 2, 2), t.LoadData(data), lambda description: description]
    assert len(Encoder().classes(FewShotTasks(l2l.data.Taskset(data, steps)))[0]) == 9000


@pytest.mark.parametrize(
    "wrapper", [FewShotTasks, OpenSetTasks, lambda own: ZeroShotTasks(own, ATTRIBUTES)]
)
def test_a_taskset_of_varying_ways_keeps_them(wrapper):
    def any_ways(description):
        return t.FusedNWaysKShots(DATA, random.choice([2, 3, 7]), 3)(description)

    tasks = wrapper(l2l.data.Taskset(DATA, [any_ways, t.LoadData(DATA)], 30))
    assert tasks.ways == (2, 7) and {len(episode.classes) for episode in tasks} == {2, 3, 7}
    if wrapper is OpenSetTasks:
        assert all(e.is_unknown.sum() == (~e.is_unknown).sum() for e in tasks)


def test_ranges_are_drawn_for_each_episode_and_class():
    episodes = list(FewShotTasks(BLOBS, shots=(1, 4), ways=(2, 5), episodes=40))
    shots = [episode.support_labels.bincount().tolist() for episode in episodes]
    assert set(map(len, shots)) == {2, 3, 4, 5} and set().union(*shots) == {1, 2, 3, 4}
    assert any(len(set(own)) > 1 for own in shots)
    for e in episodes:
        assert e.query_labels.bincount().tolist() == [8] * len(e.classes)
        assert BLOBS.ids(e.support) == e.classes[e.support_labels].tolist()
        assert not set(BLOBS.indices(e.support)) & set(BLOBS.indices(e.query))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": (5, 3)}, r"range of ways is \(fewest, most\)"),
        ({"shots": (0, 3)}, "shots must be a whole number from 1"),
        ({"shots": (1, 2, 3)}, "range of shots"),
        ({"shots": (1, 12)}, "12 samples of class 0, and an episode needs 13"),
        ({"ways": (2, 41)}, "needs 41 classes"),
    ],
)
def test_bad_ranges_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FewShotTasks(BLOBS, **options)


@pytest.mark.parametrize(
    "settings",
    [Settings.episodic(), Settings.paper_open_set(meta_steps=2, meta_batch=2, inner_steps=1)],
    ids=["ours", "paper"],
)
def test_evaluation_of_varying_shapes_is_that_of_each_episode_alone(settings):
    train, validation, test = (OpenSetTasks(own, (1, 4), ways=(2, 4), episodes=8) for own in PARTS)
    learner = FewShotLearner(settings=settings).fit(train, validation)
    found, accuracies, rejected = learner.evaluate(test), [], []
    for e in test:
        answer, known = learner.predict(e.support, e.support_labels, e.query), ~e.is_unknown
        accuracies.append((answer.logits.argmax(1) == e.query_labels)[known].float().mean())
        rejected.append(answer.rejected[known])
    torch.testing.assert_close(found.per_episode[:, 0], torch.stack(accuracies))
    assert found.false_rejection == pytest.approx(100 * float(torch.cat(rejected).float().mean()))


def test_baselines_see_no_padding():
    def protonet(support, labels, query):
        shapes.add(tuple(labels.bincount().tolist()))
        means = torch.stack([support[labels == k].mean(0) for k in labels.unique()])
        return -torch.cdist(query, means)

    shapes, methods = set(), {"own": protonet, "bundled": "protonet", "whitened": "whitened"}
    table = compare_episodes(
        None, PARTS, (1, 4), methods, ways=(2, 4), episodes=10, transductive=True
    )
    assert table.accuracy["own"] == pytest.approx(table.accuracy["bundled"]) and len(table) == 4
    assert any(len(set(own)) > 1 for own in shapes)


class Pool(nn.Module):
    def forward(self, graphs):
        return global_mean_pool(graphs.x, graphs.batch)


class Parse(nn.Module):
    def forward(self, texts):
        return torch.tensor([list(map(float, text.split())) for text in texts])


class Add(nn.Module):
    def forward(self, pair):
        return pair[0] + pair[1]


def join_graphs(pairs):
    graphs, labels = zip(*pairs, strict=True)
    return Batch.from_data_list(list(graphs)), torch.tensor(labels)


KINDS = {
    "graphs": (lambda x, k: Data(x=x.expand(1 + k % 2, -1)), Pool, join_graphs),
    "texts": (lambda x, k: " ".join(map(str, x.tolist())), Parse, None),
    "pairs": (lambda x, k: (x / 2, x / 2), Add, None),
}


def tasksets(kind, collate):
    samples = [kind(x, k) for k, x in enumerate(BLOBS.x)]
    data = l2l.data.MetaDataset(StackDataset(samples, BLOBS.names))
    draws = (t.FusedNWaysKShots(data, 3, 4, filter_labels=list(own)) for own in (TRAIN, VAL, TEST))
    return [l2l.data.Taskset(data, [draw, t.LoadData(data)], 10, collate) for draw in draws]


@pytest.mark.parametrize("name", KINDS)
def test_samples_of_any_kind_score_as_their_features_do(name):
    kind, backbone, collate = KINDS[name]
    train, validation, test = map(FewShotTasks, tasksets(kind, collate))
    found = FewShotLearner(backbone()).fit(train, validation).evaluate(test)
    plain = tasksets(lambda x, k: x, None)
    train, validation, features = map(FewShotTasks, plain)
    expected = FewShotLearner().fit(train, validation).evaluate(features)
    torch.testing.assert_close(found.per_episode, expected.per_episode, equal_nan=True)
    assert len(next(iter(DataLoader(test, batch_size=2))).classes) == 2
    tables = (
        compare_episodes(*own, 1, ["protonet"])
        for own in ((backbone(), tasksets(kind, collate)), (None, plain))
    )
    assert next(tables).accuracy.item() == next(tables).accuracy.item()


def test_graphs_without_a_collation_get_a_message():
    with pytest.raises(ValueError, match=r"type Data cannot be joined.*task_collate"):
        FewShotTasks(tasksets(KINDS["graphs"][0], None)[0])[0]


class Maps(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(x[..., None, None] + torch.tensor([[-1.0, 1.0], [2.0, -2.0]]))


@pytest.mark.parametrize(
    "pack",
    [
        lambda m: m,
        lambda m: (m,),
        lambda m: {"features": m},
        lambda m: m.flatten(2).mT,
        lambda m: m[:, :, None],
    ],
    ids=["bare", "tuple", "dict", "tokens", "video"],
)
def test_maps_and_tokens_are_averaged_wherever_they_are(pack):
    torch.testing.assert_close(Encoder(Maps(pack))(BLOBS.x), BLOBS.x, atol=1e-5, rtol=0)


def test_samples_without_a_backbone_are_flattened():
    assert torch.equal(Encoder()(BLOBS.x.view(-1, 1, 4, DIM // 4)), BLOBS.x)


def test_a_rate_of_rejections_acts_with_closed_set_validation():
    train, validation, _ = three(FewShotTasks, 2, episodes=40)

    def rejected(**options):
        learner = FewShotLearner().fit(train, validation, **options)
        answers = (learner.predict(e.support, e.support_labels, e.query) for e in validation)
        return float(torch.cat([answer.rejected for answer in answers]).float().mean())

    assert rejected() == 0 and rejected(false_rejection=0.2) == pytest.approx(0.2, abs=0.02)
    with pytest.raises(ValueError, match="false_rejection is for open-set"):
        compare_episodes(None, PARTS, false_rejection=0.2)


@pytest.mark.parametrize("noise", [0.0, 0.1], ids=["fixed", "augmented"])
def test_a_comparison_runs_each_different_sample_once_and_charges_no_method(noise, monkeypatch):
    class Counting(nn.Module):
        def forward(self, samples):
            counts.append(len(samples))
            return samples

    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + noise * torch.randn(DIM), y

    # The clock goes by a second for each sample that the backbone reads.
    counts, parts = [], [Noisy(*own.tensors) for own in PARTS]
    monkeypatch.setattr("time.perf_counter", lambda: float(sum(counts)))
    table = compare_episodes(
        Counting(), parts, 1, ["hdfa", "protonet"], queries=2, episodes=20, open_set=True
    )
    assert sum(counts) > 2000 if noise else len(BLOBS) / 2 < sum(counts) <= len(BLOBS)
    assert not table.seconds.any()

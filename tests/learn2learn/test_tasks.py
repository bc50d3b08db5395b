import pickle
import random
import subprocess
import sys

import learn2learn as l2l
import numpy as np
import pytest
import torch
from learn2learn.data import transforms as t
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from hdfa_plugins.learn2learn import Episode, FewShotTasks, OpenSetTasks, ZeroShotTasks
from tests.learn2learn.support import ATTRIBUTES, Blobs, taskset


def jitter(description):
    def add_noise(item):
        return item[0] + torch.rand(()) + np.random.rand() + random.random(), item[1]

    for sample in description:
        sample.transforms.append(add_noise)
    return description


def odd_samples(description):
    return [l2l.data.DataDescription(index) for index in range(1, 480, 2)]


def built(*steps, data=None):
    data = l2l.data.MetaDataset(data or Blobs())
    return l2l.data.Taskset(data, [step(data) for step in (*steps, t.LoadData)])


@pytest.mark.parametrize("name", [int, lambda row: 1000 - 7 * row, "class {}".format])
def test_episodes_keep_the_original_ids_under_shuffled_remapping(name):
    data = Blobs(name=name)
    for episode in FewShotTasks(taskset(data), shots=2, episodes=5):
        assert episode.support.shape == (6, 16)
        assert episode.classes[episode.support_labels].tolist() == data.ids(episode.support)
        assert episode.classes[episode.query_labels].tolist() == data.ids(episode.query)
        assert episode.query_classes.tolist() == data.ids(episode.query)
        assert len(set(data.indices(episode.support) + data.indices(episode.query))) == 18


def test_episodes_follow_the_seed_and_leave_the_global_generators_alone():
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    source, before = taskset(extra=[jitter]), states()
    first = FewShotTasks(source, seed=3)[7]
    assert states() == before
    jitter(source.sample_task_description()), source.sample()
    assert FewShotTasks(source, seed=3)[7].query.equal(first.query)
    assert not FewShotTasks(source, seed=4)[7].query.equal(first.query)
    assert not FewShotTasks(source, seed=3)[8].query.equal(first.query)


def test_an_endless_taskset_gets_a_length_and_iteration_ends():
    assert len(FewShotTasks(taskset())) == 2000
    tasks = FewShotTasks(taskset(num_tasks=4))
    assert len(list(tasks)) == 4
    assert tasks[-1].query.equal(tasks[3].query)
    with pytest.raises(IndexError):
        tasks[4]


def test_a_used_cached_taskset_can_be_pickled_once_wrapped():
    source = taskset(num_tasks=3)
    source[0]
    with pytest.raises((pickle.PicklingError, AttributeError, TypeError)):
        pickle.dumps(source)
    tasks = OpenSetTasks(source)
    assert pickle.loads(pickle.dumps(tasks))[2].query.equal(tasks[2].query)


def test_workers_give_the_same_stacked_batches():
    tasks = OpenSetTasks(taskset(Blobs(name=str)), episodes=4)
    batches = list(DataLoader(tasks, 2, num_workers=2))
    expected = Episode.stack([tasks[2], tasks[3]])
    assert batches[1].query.shape == (2, 30, 16)
    assert batches[1].query.equal(expected.query)
    assert batches[1].classes.tolist() == [tasks[i].classes.tolist() for i in (2, 3)]


@pytest.mark.parametrize(
    "ways",
    [
        [lambda d: t.NWays(d, 3), lambda d: t.KShots(d, 4)],
        [lambda d: t.FusedNWaysKShots(d, 3, 4)],
    ],
)
def test_ways_may_follow_a_filter(ways):
    source = built(lambda d: t.FilterLabels(d, [2, 5, 7, 9]), *ways)
    with pytest.raises(TypeError):
        source.sample()
    drawn = [episode.classes for episode in FewShotTasks(source, episodes=9)]
    assert set(np.concatenate(drawn)) == {2, 5, 7, 9}


def test_a_users_own_filter_is_kept():
    data = Blobs()
    source = built(lambda _: odd_samples, lambda d: t.FusedNWaysKShots(d, 3, 4), data=data)
    indices = data.indices(FewShotTasks(source)[0].query)
    assert len(indices) == 9
    assert all(index % 2 for index in indices)


def test_the_omniglot_benchmark_gives_right_ids_and_leaks_no_class(monkeypatch):
    labels = torch.arange(1623).repeat_interleave(2)
    images = labels.float().view(-1, 1, 1, 1).expand(-1, 1, 3, 3)
    data = StackDataset(images, labels.tolist())
    monkeypatch.setattr(l2l.vision.datasets, "FullOmniglot", lambda **_: data)
    random.seed(0)
    train, _, test = l2l.vision.benchmarks.get_tasksets("omniglot", 5, 2, 5, 2)
    leaked = {int(image.max()) for _ in range(5) for image in test.sample()[0]}
    assert leaked & set(train.dataset.labels)
    for episode in FewShotTasks(test, episodes=10):
        assert episode.support[:, 0, 1, 1].tolist() == episode.classes.tolist()
        assert set(episode.classes) <= set(test.dataset.labels)


def test_stale_bookkeeping_is_named(tmp_path):
    def stored(labels):
        data = TensorDataset(torch.randn(len(labels), 2), labels)
        data._bookkeeping_path = str(tmp_path / "bookkeeping.pkl")
        return data

    labels = torch.arange(5).repeat_interleave(6)
    FewShotTasks(taskset(stored(labels)))
    with pytest.raises(ValueError, match="bookkeeping"):
        FewShotTasks(taskset(stored(labels.flip(0))))


def test_unequal_queries_work_and_stack_once_capped():
    source = built(lambda d: t.NWays(d, 3), data=Blobs(sizes=(3, 5, 8, 13)))
    episodes = list(FewShotTasks(source, shots=2, episodes=8))
    for episode in episodes:
        assert episode.query_labels.bincount().tolist() == [
            (1, 3, 6, 11)[c] for c in episode.classes
        ]
    with pytest.raises(ValueError, match="`queries`"):
        Episode.stack(episodes)
    assert Episode.stack(list(FewShotTasks(source, queries=2, episodes=8))).query.shape[:2] == (
        8,
        6,
    )


def test_queries_may_come_from_another_data_set():
    data, other = Blobs(), Blobs(sizes=(5,) * 40, seed=1)
    episode = OpenSetTasks(taskset(data, samples=2), shots=2, queries=3, query_set=other)[0]
    assert data.ids(episode.support) == episode.classes[episode.support_labels].tolist()
    assert other.x[other.indices(episode.query)].equal(episode.query)
    assert other.ids(episode.query) == episode.query_classes.tolist()


@pytest.mark.parametrize("drawn", [3, 6])
def test_unknown_classes_never_reach_the_support(drawn):
    data = Blobs()
    for episode in OpenSetTasks(taskset(data, range(6), ways=drawn), ways=3, episodes=10):
        unknown = set(data.ids(episode.query[episode.is_unknown]))
        assert len(unknown) == 3
        assert unknown.isdisjoint(data.ids(episode.support))
        assert episode.is_unknown.sum() == 15


def test_zero_shot_episodes_carry_their_classes_attributes():
    data = Blobs()
    batch = next(iter(DataLoader(ZeroShotTasks(taskset(data, range(30, 40)), ATTRIBUTES), 2)))
    assert batch.attributes.equal(ATTRIBUTES[batch.classes])
    assert batch.classes[1][batch.query_labels[1]].tolist() == data.ids(batch.query[1])


class CUBirds200(Blobs):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FewShotTasks(taskset(Blobs((9, 9, 4, 9)))), "4 samples of class 2.*needs 6"),
        (lambda: FewShotTasks(taskset(classes=[1, 2])), "needs 3 classes.*has 2"),
        (lambda: OpenSetTasks(taskset(classes=range(5))), "3 known and 3 unknown.*has 5"),
        (lambda: FewShotTasks(taskset(), shots=6), "6 shots leave 0 queries"),
        (lambda: FewShotTasks(taskset(), shots=2, queries=5), "shots plus queries.*at least 7"),
        (lambda: FewShotTasks(taskset(), shots=0), "shots must be"),
        (lambda: FewShotTasks(Blobs().x), "Expected a learn2learn Taskset"),
        (lambda: FewShotTasks(taskset(), query_set=Blobs((3,) * 39)), "0 samples of class 39"),
        (lambda: FewShotTasks(built(lambda d: t.KShots(d, 3, True))), "replacement"),
        (lambda: ZeroShotTasks(taskset(), ATTRIBUTES[:39]), "39 rows.*40 labels"),
        (lambda: ZeroShotTasks(taskset(Blobs(name=lambda k: k + 1)), ATTRIBUTES), "row numbers"),
        (lambda: ZeroShotTasks(taskset(CUBirds200()), ATTRIBUTES), "not their row numbers"),
        (lambda: ZeroShotTasks(taskset(), {0: [1.0]}), "39 of the 40 .* class 1"),
        (lambda: ZeroShotTasks(taskset(), ATTRIBUTES / 0), "Class 0 .* 6 NaN or infinite"),
    ],
)
def test_bad_input_fails_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_without_learn2learn_the_head_works_and_the_error_gives_the_command():
    script = """
import sys, torch
sys.modules["learn2learn"] = None
from hdfa_plugins.learn2learn import FewShotTasks, HDFAHead
print(HDFAHead(torch.eye(2), [0, 1])(torch.eye(2)).argmax(1).tolist())
FewShotTasks(None)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "[0, 1]"
    assert run.stderr.strip().endswith(
        "pip install --no-deps learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext"
    )

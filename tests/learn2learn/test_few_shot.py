import copy
from pathlib import Path

import learn2learn as l2l
import pytest
import torch
from learn2learn.data import transforms as t
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, HDFAHead, OpenSetTasks
from tests.learn2learn.support import DIM, TEST, VAL, Blobs, quick, taskset, three


@pytest.fixture(scope="module")
def tasks():
    return three(OpenSetTasks, 1, episodes=60)


@pytest.fixture(scope="module")
def learner(tasks):
    return FewShotLearner(settings=quick()).fit(*tasks[:2], false_rejection=0.2)


def network():
    return nn.Sequential(nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM), nn.Dropout(0.5))


def test_it_beats_learn2learns_prototypes_and_separates_unknowns(learner, tasks):
    right = []
    for e in tasks[2]:
        logits = l2l.nn.PrototypicalClassifier(e.support, e.support_labels)(e.query)
        right.append((logits.argmax(1) == e.query_labels)[~e.is_unknown].float().mean())
    result = learner.evaluate(tasks[2])
    assert result.accuracy > 100 * torch.stack(right).mean() + 15
    assert result.auroc > 70
    assert result.ci95 == pytest.approx(196 * result.per_episode[:, 0].std().item() / 60**0.5)


def test_the_threshold_rejects_the_share_asked_for(learner, tasks):
    assert learner.evaluate(tasks[1]).false_rejection == pytest.approx(20, abs=0.5)
    strict = copy.deepcopy(learner).calibrate(tasks[1], 0.05)
    fresh = strict.evaluate(OpenSetTasks(taskset(classes=VAL), episodes=60, seed=9))
    assert fresh.false_rejection == pytest.approx(5, abs=3)
    assert fresh.detection > 3 * fresh.false_rejection


def test_a_querys_result_does_not_depend_on_the_others(tasks):
    learner, e = FewShotLearner(network(), quick()).fit(*tasks[:2]), tasks[2][0]
    together = learner.predict(e.support, e.support_labels, e.query)
    alone = learner.predict(e.support, e.support_labels, e.query[4:5])
    torch.testing.assert_close(alone.logits, together.logits[4:5])
    torch.testing.assert_close(alone.unknown_scores, together.unknown_scores[4:5])
    with pytest.raises(ValueError, match="track_running_stats"):
        FewShotLearner(nn.BatchNorm1d(DIM, track_running_stats=False))


def test_one_learner_serves_other_ways_and_shots(learner):
    other = taskset(classes=TEST, ways=5, samples=9)
    one, five = (learner.evaluate(FewShotTasks(other, k, episodes=30)) for k in (1, 5))
    assert five.accuracy > one.accuracy > 60
    assert five.auroc is None
    assert 10 < learner.evaluate(OpenSetTasks(other, 5, episodes=30)).false_rejection < 30


def test_predictions_map_back_to_names_with_unequal_shots(learner):
    data = Blobs(name=lambda row: f"name {-row}")
    support, query = [372, 0, 373, 1, 2, 3, 36, 37], [*range(4, 12), *range(374, 384)]
    prediction = learner.predict(data.x[support], data.ids(data.x[support]), data.x[query])
    assert prediction.classes.tolist() == ["name -3", "name -31", "name 0"]
    assert (prediction.labels == data.ids(data.x[query])).mean() > 0.85


def test_unequal_queries_train_and_evaluate():
    data = l2l.data.MetaDataset(Blobs(sizes=[4 + row % 5 for row in range(40)]))
    parts = [
        FewShotTasks(
            l2l.data.Taskset(
                data, [t.FilterLabels(data, list(part)), t.NWays(data, 3), t.LoadData(data)]
            ),
            episodes=10,
        )
        for part in (range(20), VAL, TEST)
    ]
    assert FewShotLearner(settings=quick()).fit(*parts[:2]).evaluate(parts[2]).accuracy > 65


def test_the_scale_of_the_samples_does_not_matter(learner, tasks):
    data = Blobs()
    data.x = data.x * 40 + 128
    scaled = three(OpenSetTasks, 1, data=data, episodes=60)
    result = FewShotLearner(settings=quick()).fit(*scaled[:2]).evaluate(scaled[2])
    assert result.accuracy == pytest.approx(learner.evaluate(tasks[2]).accuracy, abs=0.5)


def test_a_frozen_backbone_its_modes_and_the_generator_are_left_alone(tasks):
    backbone = network()
    state, generator = copy.deepcopy(backbone.state_dict()), torch.get_rng_state()
    FewShotLearner(backbone, quick(loss="sampled")).fit(*tasks[:2]).evaluate(tasks[2])
    torch.testing.assert_close(backbone.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in backbone.modules())
    assert torch.get_rng_state().equal(generator)


def test_fine_tuning_improves_a_poor_backbone_and_keeps_the_best_check():
    train, val, _ = three(FewShotTasks, 1, episodes=40)
    backbone = nn.Linear(DIM, 4)
    learner = FewShotLearner(backbone, quick(meta_steps=24, flows=False, pairs=0))
    scores = learner.fit(train, val, backbone_lr=0.03).history.scores
    assert max(scores.values()) > scores[0] + 0.1
    assert learner.evaluate(val).accuracy == pytest.approx(100 * max(scores.values()), abs=1e-3)


def test_images_of_32_px_go_through_cnn4_in_worker_processes():
    labels = torch.arange(8).repeat_interleave(6)
    images = 255 * torch.rand(8, 3, 32, 32)[labels] + 20 * torch.randn(48, 3, 32, 32)
    data = TensorDataset(images, labels)
    train, val = (FewShotTasks(taskset(data, range(i, i + 4)), episodes=3) for i in (0, 4))
    backbone = l2l.vision.models.CNN4(5, hidden_size=8).features
    learner = FewShotLearner(backbone, quick(), workers=1).fit(train, val)
    assert learner.evaluate(val).accuracy > 80


def test_a_saved_learner_loads_with_its_backbone(tasks, tmp_path):
    learner = FewShotLearner(network(), quick()).fit(*tasks[:2])
    learner.save(path := tmp_path / "learner.safetensors")
    loaded, e = FewShotLearner.load(path, network()), tasks[2][0]
    before, after = (m.predict(e.support, e.support_labels, e.query) for m in (learner, loaded))
    torch.testing.assert_close(before[2:], after[2:], rtol=0, atol=0)
    assert before.rejected.any()
    with pytest.raises(ValueError, match="same architecture"):
        FewShotLearner.load(path)


def test_mistakes_are_named(learner, tasks):
    fresh, data = FewShotLearner(settings=quick()), Blobs()
    overlapping = [FewShotTasks(taskset(data, part)) for part in (range(9), range(7, 12))]
    with pytest.raises(ValueError, match="overlap in 2 of 9 and 5, such as class 7"):
        fresh.fit(*overlapping)
    with pytest.raises(ValueError, match="Wrap the Taskset"):
        fresh.fit(taskset(), tasks[1])
    with pytest.raises(ValueError, match="between 0 and 1"):
        fresh.fit(*tasks[:2], false_rejection=5)
    with pytest.raises(ValueError, match="no backbone"):
        fresh.fit(*tasks[:2], backbone_lr=0.1)
    with pytest.raises(ValueError, match="not trained"):
        fresh.evaluate(tasks[2])
    with pytest.raises(ValueError, match="NaN"):
        learner.predict(torch.full((3, DIM), torch.nan), [0, 1, 2], torch.ones(1, DIM))
    with pytest.raises(ValueError, match="made for 16"):
        learner.predict(torch.eye(3), [0, 1, 2], torch.eye(3))
    others = OpenSetTasks(taskset(classes=TEST), episodes=60, seed=1)
    with pytest.raises(ValueError, match="same episodes"):
        learner.evaluate(tasks[2]).difference(learner.evaluate(others))


def test_a_backbones_error_says_that_samples_come_in_batches(tasks):
    learner, e = FewShotLearner(network(), quick()).fit(*tasks[:2]), tasks[2][0]
    with pytest.raises(RuntimeError, match=r"single sample as x\[None\]"):
        learner.predict(e.support, e.support_labels, e.query[0, :3])


def test_the_head_stands_in_for_the_prototypical_classifier():
    labels = torch.tensor([7, 2, 7, 4, 2, 7])
    support = (10 * torch.eye(8)[labels] + 0.1 * torch.randn(6, 8)).requires_grad_()
    query = (10 * torch.eye(8)[[2, 4, 7]]).requires_grad_()
    ours, theirs = HDFAHead(support, labels), l2l.nn.PrototypicalClassifier(support, labels)
    torch.testing.assert_close(ours.prototypes, theirs.prototypes)
    assert ours(query).argmax(1).tolist() == theirs(query).argmax(1).tolist() == [0, 1, 2]
    loss = nn.functional.cross_entropy(ours(query), torch.tensor([1, 2, 0]))
    for gradient in torch.autograd.grad(loss, [support, query]):
        assert 0 < gradient.abs().sum() < torch.inf
    assert ours.unknown_score(-query).min() > ours.unknown_score(query).max()
    with pytest.raises(ValueError, match="fit_"):
        HDFAHead()(query)


def test_clones_of_a_head_are_independent(learner, tasks):
    head, first, second = learner.head(), tasks[2][0], tasks[2][1]
    head.fit_(first.support, first.support_labels)
    l2l.clone_module(head).fit_(second.support, second.support_labels)
    expected = learner.predict(first.support, first.support_labels, first.query).logits
    torch.testing.assert_close(head(first.query), expected)


@pytest.mark.parametrize("kind", ["maps", "tokens"])
def test_a_learners_head_averages_maps_and_tokens(learner, tasks, kind):
    def spread_out(x):
        tokens = torch.stack([x + x.flip(-1), x - x.flip(-1)], -2)
        return tokens if kind == "tokens" else tokens.mT[..., None]

    head, e = learner.head(), tasks[2][0]
    expected = learner.predict(e.support, e.support_labels, e.query).logits
    for index in (slice(None), None):  # One episode, and a batch of one.
        head.fit_(spread_out(e.support[index]), e.support_labels[index])
        found = head(spread_out(e.query[index]))
        torch.testing.assert_close(found, expected[index], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("trained", [False, True])
def test_maml_differentiates_twice_through_the_head(learner, tasks, trained):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(DIM, DIM)
            self.head = learner.head() if trained else HDFAHead()

        def forward(self, e):
            self.head.fit_(self.backbone(e.support), e.support_labels)
            logits = self.head(self.backbone(e.query))
            return nn.functional.cross_entropy(logits, e.query_labels, ignore_index=-1)

    maml, episode, gradients = l2l.algorithms.MAML(Model(), lr=0.01), tasks[2][0], []
    for first_order in (False, True):
        clone = maml.clone(first_order=first_order)
        clone.adapt(before := clone(episode))
        after = clone(episode)
        assert after < before
        gradients.append(torch.autograd.grad(after, maml.module.backbone.weight)[0])
    assert gradients[0].isfinite().all()
    assert not torch.allclose(*gradients)


def test_a_file_of_format_version_1_still_loads(tasks):
    stored = Path(__file__).parents[1] / "stored" / "few-shot-learner-v1.safetensors"
    result = (learner := FewShotLearner.load(stored)).evaluate(tasks[2])
    with pytest.warns(UserWarning, match="calibrated for 3 ways and 1 shots"):
        learner.evaluate(OpenSetTasks(taskset(classes=TEST), 2, episodes=2))
    assert result.accuracy > 75
    assert result.detection > 2 * result.false_rejection

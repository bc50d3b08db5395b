import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from avalanche.models import FeCAMClassifier
from torch import nn
from torch.distributions import MultivariateNormal

from hdfa_plugins.avalanche._virtual import rotations
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.incremental.baselines import GaussianClassifier, RowwiseFeCAM
from hdfa_plugins.experiments.incremental.comparison import Run
from hdfa_plugins.experiments.incremental.recipes import FEATURES, RECIPES, Recipe, run_incremental
from hdfa_plugins.experiments.incremental.streams import experience_sizes, make_stream
from hdfa_plugins.experiments.results import Unfinished
from hdfa_plugins.experiments.training import Schedule, train


def test_class_order_and_validation_split():
    labels = torch.arange(10).repeat(30)
    is_train = torch.arange(300) < 200
    stream = make_stream(
        labels[:, None], labels, is_train, experience_sizes(10, 5, 2), validate=True
    )
    assert stream.sizes == (5, 3, 2)
    arrival = [int(stream.inputs[stream.labels == k][0]) for k in range(10)]
    assert arrival == np.random.RandomState(1993).permutation(10).tolist()
    assert (stream.test.sum(), stream.train.sum()) == (20, 180)
    assert torch.equal(stream.test ^ stream.train, is_train)


@pytest.mark.filterwarnings("ignore")
def test_fecam_scores_are_avalanches():
    x, scores = torch.rand(3, 40, 6), []
    for classifier in (FeCAMClassifier(), RowwiseFeCAM()):
        classifier.update_class_means_dict({k: x[k].mean(0) for k in range(3)})
        classifier.update_class_cov_dict(
            classifier.apply_cov_transforms({k: x[k].T.cov() for k in range(3)})
        )
        scores.append(classifier(x[0]))
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)


def test_icarl_predicts_no_class_that_has_yet_to_arrive():
    labels = torch.arange(4).repeat(40)
    # Classes are far apart, yet each sample is nearer to the origin than to its class's direction.
    x = torch.randn(160, 256, generator=torch.Generator().manual_seed(0))
    x += 7 * torch.eye(4, 256)[labels]
    stream = make_stream(x, labels, torch.arange(160) < 120, (2, 2), False)
    (result,) = run_incremental(stream, FEATURES, ["icarl"])
    assert min(result.scores["accuracies"]) > 90


def test_the_gaussian_baseline_is_a_gaussian():
    x, classifier = torch.randn(2, 50, 4), GaussianClassifier(2, own=1.0, ridge=0.0, log_det=1.0)
    classifier.learn(x.flatten(0, 1), torch.arange(2).repeat_interleave(50))
    unit = nn.functional.normalize(x - x.mean((0, 1)), dim=-1)
    densities = [MultivariateNormal(u.mean(0), u.T.cov()).log_prob(unit[0]) for u in unit]
    torch.testing.assert_close(
        classifier(x[0]), torch.stack(densities, 1).log_softmax(1), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("adam", [False, True])
def test_killed_training_resumes_to_the_same_weights(adam, tmp_path):
    pixels, labels = torch.randint(256, (8, 3, 8, 8), dtype=torch.uint8), torch.arange(8) % 2

    def run(checkpoint, fail_at=None):
        torch.manual_seed(0)
        network, calls = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 2)), []

        def loss(x, y):
            calls.append(1)
            if len(calls) == fail_at:
                raise KeyboardInterrupt
            return nn.functional.cross_entropy(network(x), y)

        train(network, loss, pixels, labels, Schedule(3, 0.01, 4, adam=adam), 0, checkpoint)
        return network.state_dict(), len(calls)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "checkpoint", fail_at=4)
    resumed, steps = run(tmp_path / "checkpoint")
    assert steps == 4
    torch.testing.assert_close(resumed, run(None)[0], rtol=0, atol=0)


def colours(sizes):
    labels = torch.arange(sum(sizes)).repeat(24)
    pixels = torch.randint(60, (len(labels), 3, 16, 16), dtype=torch.uint8)
    pixels[torch.arange(len(labels)), labels % 3] += (150 - 70 * (labels // 3)).byte()[
        :, None, None
    ]
    is_train = torch.arange(len(labels)) < 20 * sum(sizes)
    return make_stream(pixels, labels, is_train, sizes, validate=False)


@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
def test_methods_on_pixels_share_one_base_network(tmp_path):
    recipe = replace(RECIPES["small"], base=Schedule(4, 0.01, 8), step=Schedule(1, 1e-3, 8))
    results = run_incremental(
        colours((2, 1)),
        recipe,
        ["hdfa", "icarl", "fecam"],
        cache=tmp_path,
        changes={"exemplars": 4},
    )
    assert len(list(tmp_path.iterdir())) == 1
    assert all(result.scores["final_accuracy"] > 80 for result in results)


@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
@pytest.mark.parametrize("method", ["hdfa", "replay", "er-ace", "icarl", "ncm", "gaussian"])
def test_a_killed_run_goes_on_from_its_last_experience(method, tmp_path, monkeypatch):
    stream, save, saved = colours((2, 1, 1)), Run.save, []
    recipe = Recipe("small", Schedule(1, 0.01, 8), Schedule(1, 0.01, 8), stretches=False)

    def watch(run, *arguments):
        save(run, *arguments)
        saved.append(copy.deepcopy(run.strategy.model.state_dict()))
        if len(saved) == 5:
            raise KeyboardInterrupt

    def scores():
        options = {"cache": tmp_path, "changes": {"exemplars": 4}}
        return run_incremental(stream, recipe, [method], **options)[0].scores

    monkeypatch.setattr(Run, "save", watch)
    unbroken = scores()
    with pytest.raises(KeyboardInterrupt):
        scores()
    assert scores() == unbroken
    assert len(saved) == 6
    torch.testing.assert_close(saved[5], saved[2], rtol=0, atol=0)


def test_the_base_networks_seconds_stand_apart(monkeypatch):
    monkeypatch.setattr(
        "hdfa_plugins.experiments.incremental.recipes.train_base", lambda *_: 3600.0
    )
    recipe = Recipe("small", Schedule(1, 0.01), Schedule(1, 0.01))
    (result,) = run_incremental(colours((2, 1)), recipe, ["ncm"])
    assert result.seconds < 600 and result.scores["base_seconds"] == 3600


@pytest.mark.parametrize(("base", "rotated"), [(1, True), (2, False)])
def test_the_steps_have_rotations_after_a_cold_start(base, rotated, monkeypatch):
    schedule, widths = Schedule(1, 0.01, 8), set()
    cold = {"virtual_classes": "rotations", "cold_start": (schedule, schedule)}
    recipe = Recipe("small", schedule, schedule, **cold).for_classes(4, base)

    def note(images, labels, classes):
        widths.add(classes)
        return rotations(images, labels, classes)

    monkeypatch.setattr("hdfa_plugins.avalanche._virtual.rotations", note)
    run_incremental(colours((2, 2)), recipe, ["hdfa"])
    assert widths == ({2, 4} if rotated else {2})


def test_a_run_that_stops_early_scores_as_the_whole_one_did_there():
    stream, recipe = colours((2, 1, 1)), Recipe("small", Schedule(1, 0.01, 8), Schedule(1, 0.01, 8))
    whole, part = (run_incremental(stream, recipe, ["ncm"], experiences=n)[0] for n in (None, 2))
    assert part.scores["accuracies"] == whole.scores["accuracies"][:2]
    assert part.extras["classes"] == [2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_fecam_learns_scarce_classes_from_features_that_nearly_sum_to_zero(seed):
    """Such are a transformer's, after its last normalisation."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(8).repeat(60)
    x = torch.randn(480, 64, generator=generator) + torch.randn(8, 64, generator=generator)[labels]
    x = x - x.mean(1, keepdim=True) + 0.05
    stream = make_stream(x, labels, torch.arange(480) < 400, (4, 4), False)
    (result,) = run_incremental(stream, FEATURES, ["fecam"], shots=5)
    assert result.scores["final_accuracy"] > 90


def test_a_killed_run_is_not_resumed_with_other_weights(tmp_path, monkeypatch):
    recipe, file = Recipe("small", Schedule(1, 0.01), Schedule(1, 0.01)), tmp_path / "base.pt"
    stream, save = colours((2, 1)), Run.save
    monkeypatch.setattr(Run, "save", lambda *given: save(*given) or 1 / 0)
    for _ in range(2):
        torch.save(make_backbone("small").state_dict(), file)
        with pytest.raises(ZeroDivisionError):
            run_incremental(stream, recipe, ["ncm"], cache=tmp_path, weights=file)
    assert len(list(tmp_path.glob("running-*"))) == 2


def test_a_killed_comparison_repeats_no_method_that_had_finished(tmp_path, monkeypatch):
    stream, save, saved = colours((2, 1)), Run.save, []
    recipe = Recipe("small", Schedule(1, 0.01), Schedule(1, 0.01))

    def watch(*arguments):
        saved.append(save(*arguments))
        if len(saved) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "save", watch)
    with pytest.raises(Unfinished) as killed:
        run_incremental(stream, recipe, ["ncm", "naive"], cache=tmp_path)
    first, _ = run_incremental(stream, recipe, ["ncm", "naive"], cache=tmp_path)
    assert first.scores == killed.value.results[0].scores
    assert len(saved) == 4
    assert not list(tmp_path.glob("running-*"))

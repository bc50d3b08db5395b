"""`compare_incremental`, on a user's own model, benchmark and strategy."""

import numpy as np
import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.models import IncrementalClassifier
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset
from transformers.modeling_outputs import SequenceClassifierOutput

from hdfa_plugins.compare import compare_episodes, compare_incremental
from hdfa_plugins.experiments.incremental.methods import METHODS
from hdfa_plugins.experiments.incremental.protocol import incremental_scores
from hdfa_plugins.experiments.variants import LADDER, VARIANTS
from hdfa_plugins.layers.search import TRIAL_SAMPLES
from tests.avalanche.support import DIM, classic, from_groups, mlp, modern

pytestmark = pytest.mark.filterwarnings("ignore:HDFA meta-trains")
FROZEN = ["ncm", "fecam", "gaussian", "teen", "ranpac", "acil"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.body = nn.Linear(16, 10), nn.Linear(DIM, 16)

    def forward(self, x):
        return self.fc(self.body(x).tanh())


def my_replay(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"train_mb_size": 24, "train_epochs": 8, "evaluator": EvaluationPlugin()}
    return Replay(
        model=model, optimizer=optimizer, criterion=nn.CrossEntropyLoss(), mem_size=50, **options
    )


def test_every_method_runs_on_a_users_model_beside_the_users_own():
    names = [name for name in METHODS if name not in LADDER[:-1]]
    benchmark = classic(shuffle=True)
    state = torch.get_rng_state()
    table = compare_incremental(Net, benchmark, [*names, my_replay], epochs=8, lr=0.1)
    assert list(table.index) == [*names, "my_replay"] and torch.equal(state, torch.get_rng_state())
    assert table["final_accuracy"].drop("naive").min() > 85
    assert table.loc["naive", "forgetting"] > table.loc["replay", "forgetting"]
    assert table.loc["my_replay", "bytes_per_class"] == 50 * DIM * 4 // 10
    assert table.loc["replay", "bytes_per_class"] == 20 * DIM * 4 + 17 * 4
    assert (
        table["ece"].isna().to_dict().items() >= {"ncm": True, "icarl": True, "hdfa": False}.items()
    )


@pytest.mark.parametrize(
    ("make", "benchmark"),
    [
        (mlp, modern),
        (lambda: mlp(IncrementalClassifier(16)), classic),
        (lambda: mlp(nn.Linear(16, 50)), lambda: from_groups([7, 2], [40], [2, 5])),
    ],
)
def test_other_benchmarks_and_heads(make, benchmark):
    table = compare_incremental(make, benchmark(), ["hdfa", "ncm", "fecam"], seeds=2, epochs=1)
    assert table["accuracies"].map(min).min() > 90 and table["final_accuracy_sd"].notna().all()
    assert [len(row) for row in table.loc["hdfa", "matrix"]] == [1, 2, 3]


def test_the_baselines_run_on_avalanches_newer_benchmarks():
    names = [name for name in METHODS if name not in (*VARIANTS, "icarl")]
    assert list(compare_incremental(mlp, modern(), names, epochs=1).index) == names


def test_with_few_shots_a_baseline_takes_enough_steps_to_learn_them():
    def new_accuracy(**options):
        table = compare_incremental(mlp, classic(), {"mine": "replay"}, shots=2, lr=0.01, **options)
        return table.loc["mine", "new_accuracy"]

    assert new_accuracy() > 90 > 60 > new_accuracy(epochs=5)


def test_the_scores_of_a_known_run():
    first = np.array([[4, 4, 9, 9], [1, 1, 1, 0], [0.75] * 4, [0] * 4])
    second = np.array([[4, 4, 9, 9, 0, 0], [1, 0, 0, 0, 1, 1], [0.9] * 6, [0] * 6])
    scores = incremental_scores([first, second], [[4, 9], [0]], True, by_experience=False)
    assert scores.pop("matrix") == [[75], [25, 100]] and scores.pop("accuracies") == [75, 50]
    expected = {"final_accuracy": 50, "average_accuracy": 62.5, "forgetting": 50, "ece": 40}
    assert scores == pytest.approx(
        expected | {"base_accuracy": 25, "new_accuracy": 100, "harmonic": 40, "drop": 25}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"make_model": mlp()}, "new model at each call"),
        ({"benchmark": [1, 2]}, "train_stream"),
        ({"methods": ["hdfa", "repaly"]}, "Unknown method repaly"),
        ({"methods": [lambda m: m, lambda m: m]}, "one name"),
        ({"methods": [lambda m: m]}, "must return an Avalanche strategy"),
        ({"methods": ["icarl"], "benchmark": modern()}, "nc_benchmark"),
        ({"seeds": 0}, "seeds must be"),
        ({"whiten": True}, "no use for the setting whiten"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        compare_incremental(**{"make_model": mlp, "benchmark": classic()} | changes)


def test_a_failing_method_loses_no_other_result():
    with pytest.warns(UserWarning, match="broken failed .ZeroDivisionError"):
        table = compare_incremental(mlp, classic(), {"broken": lambda _: 1 / 0, "means": "ncm"})
    assert list(table.index) == ["means"]


def test_forgetting_is_by_test_experience_where_the_classes_stay_the_same():
    """Each domain permutes the labels of the last, so fine-tuning forgets all of it."""
    y = torch.arange(100) % 5
    domains = [TensorDataset(4 * torch.eye(5)[(y + k) % 5], y) for k in range(3)]
    for data in domains:
        data.targets = y.tolist()
    sets = list(map(as_classification_dataset, domains))
    benchmark = benchmark_from_datasets(train=sets, test=sets)
    (row,) = compare_incremental(lambda: nn.Linear(5, 5), benchmark, ["naive"], lr=0.1).itertuples()
    assert row.forgetting == 100 and row.matrix == [[100], [0, 100], [0, 0, 100]]


def test_two_returning_samples_do_not_replace_a_class():
    def old_accuracy(returning):
        generator = torch.Generator().manual_seed(0)
        centres = torch.randn(8, 24, generator=generator)

        def part(labels):
            x = centres[labels] + 1.5 * torch.randn(len(labels), 24, generator=generator)
            (data := TensorDataset(x, labels)).targets = labels.tolist()
            return as_classification_dataset(data)

        old, new = torch.arange(240) % 4, 4 + torch.arange(240) % 4
        first, test = part(old), part(torch.arange(800) % 8)
        benchmark = benchmark_from_datasets(
            train=[first, part(torch.cat([new, old[:returning]]))], test=[test]
        )
        return compare_incremental(lambda: nn.Linear(24, 8), benchmark, FROZEN).base_accuracy

    assert (old_accuracy(8) - old_accuracy(0)).abs().max() < 2.5


class Packed(Net):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(features := self.body(x).tanh(), self.fc(features))


@pytest.mark.parametrize(
    "pack",
    [lambda x, z: SequenceClassifierOutput(logits=z, hidden_states=(x,)), lambda x, z: (x, z)],
    ids=["Hugging Face", "tuple"],
)
def test_an_output_with_more_than_the_logits_scores_as_the_logits_do(pack):
    methods = ["hdfa", "paper-no-aug", "replay", "er-ace", "icarl", "ncm"]
    packed, plain = (
        compare_incremental(make, classic((6, 4)), methods, epochs=1)
        for make in (lambda: Packed(pack), Net)
    )
    assert packed.accuracies.to_dict() == plain.accuracies.to_dict()


def episode_sets():
    y = torch.arange(40).repeat_interleave(20)
    x = torch.randn(40, 16)[y] + torch.randn(800, 16)
    return [TensorDataset(x[rows], y[rows]) for rows in torch.arange(800).split([400, 200, 200])]


def test_episodes_with_a_users_backbone_and_method():
    def prototypes(support, labels, query):
        return -torch.cdist(query, torch.stack([support[labels == k].mean(0) for k in range(5)]))

    backbone, seen = nn.Linear(16, 16), []
    backbone.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    options = {"shots": 2, "episodes": 30, "queries": 4, "transductive": True, "skew": 2}
    sets = episode_sets()
    table = compare_episodes(
        backbone, sets, methods=["hdfa", "protonet", prototypes, "whitened"], **options
    )
    assert sum(seen) <= 800 + 2 * TRIAL_SAMPLES  # The search for layers runs a few more.
    assert list(table.index[-2:]) == ["hdfa-transductive", "whitened-transductive"]
    accuracy = table["accuracy"]
    assert accuracy["prototypes"] == pytest.approx(accuracy["protonet"], abs=0.2)
    assert accuracy["hdfa-transductive"] != accuracy["hdfa"] > accuracy["protonet"] > 50
    assert table["difference"]["hdfa"] == pytest.approx(
        accuracy["hdfa"] - accuracy["whitened"], abs=1e-3
    )


def test_open_set_episodes_and_mistakes():
    sets = episode_sets()
    table = compare_episodes(None, sets, 1, ["simpleshot"], open_set=True, episodes=20, queries=3)
    assert table["auroc"].item() > 60 and 0 < table["auroc_ci95"].item() < 10
    with pytest.raises(ValueError, match="must be three"):
        compare_episodes(None, sets[:2])
    with pytest.raises(ValueError, match="train and test classes overlap"):
        compare_episodes(None, [sets[0], sets[1], sets[0]])
    with pytest.raises(ValueError, match="can be transductive"):
        compare_episodes(None, sets, methods=["protonet"], transductive=True)
    with pytest.raises(ValueError, match="logits of shape"):
        compare_episodes(None, sets, methods=[lambda support, labels, query: query], episodes=2)

"""Heads, outputs and batches of many kinds: the plugin sees what the strategy really does."""

from collections import namedtuple

import pytest
import torch
import torchvision
import transformers
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import loss_metrics
from avalanche.models import cosine_layer
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.nn.functional import cross_entropy, linear, normalize
from torch.utils.data import DataLoader

from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import (
    DIM,
    ENOUGH,
    HARD,
    blobs,
    classic,
    learning,
    logged,
    mlp,
    modern,
    naive,
    options,
    protected,
    run,
)

X, Y = blobs(seed=1).tensors


def accuracy(logits):
    return float((logits.argmax(1) == Y).float().mean())


class Cosine(nn.Module):
    def __init__(self, project):
        super().__init__()
        self.project, self.weight = project, nn.Parameter(torch.randn(10, 16))

    def forward(self, x):
        return 9 * linear(normalize(self.project(x)), normalize(self.weight))


@pytest.mark.parametrize(
    "make",
    [
        lambda: cosine_layer.CosineLinear(16, 10),
        lambda: cosine_layer.SplitCosineLinear(16, 6, 4),
        lambda: cosine_layer.CosineIncrementalClassifier(16, 0),
        lambda: Cosine(nn.Linear(16, 16)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 10)),
    ],
)
def test_the_head_is_the_layer_that_makes_the_output(make):
    plugin, model = HDFAPlugin(), nn.Sequential(*mlp(make()), nn.LogSoftmax(1))
    assert protected(learning(model, plugin))
    assert plugin.predictor().heads == ("2",)


class Unusual(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.a, self.b = nn.Linear(DIM, 10), nn.Linear(10, 10), nn.Linear(DIM, 10)
        self.weight, self.finish = nn.Parameter(torch.randn(10, 10)), finish

    def forward(self, x):
        return self.finish(self, x, self.body(x).tanh())


@pytest.mark.parametrize(
    ("finish", "head", "found"),
    [
        (lambda m, x, z: z @ m.weight, None, "weight"),
        (lambda m, x, z: 9 * linear(normalize(z), normalize(m.a.weight)), None, "a.weight"),
        (lambda m, x, z: linear(z, m.a.weight, m.a.bias), "a", "a.weight"),
        (lambda m, x, z: z.mm(m.a.weight.T), "a.weight", "a.weight"),
    ],
)
def test_a_weight_that_the_model_multiplies_by_itself_is_a_head(finish, head, found):
    plugin = HDFAPlugin(head=head)
    assert protected(learning(Unusual(finish), plugin))
    assert plugin.predictor().heads == (found,)
    assert accuracy(plugin.predictor()(blobs(seed=1, **HARD).tensors[0])) > ENOUGH


@pytest.mark.parametrize(
    "finish",
    [lambda m, x, z: z @ m.weight + m.a(m.b(x)), lambda m, x, z: m.a(z) + m.b(x)],
    ids=["bare", "sum"],
)
def test_an_output_that_no_one_layer_makes_is_refused_before_training(finish):
    strategy = naive(Unusual(finish), HDFAPlugin())
    with pytest.raises(ValueError, match=r"found no head.*head="):
        strategy.train(classic().train_stream[0])
    assert strategy.clock.train_iterations == 0


@pytest.mark.parametrize(
    ("pack", "key"),
    [
        (lambda m, x, z: (m.a(z), z), 0),
        (lambda m, x, z: [z, m.a(z), m.b(x)], 1),
        (lambda m, x, z: namedtuple("Out", "z scores")(z, m.a(z)), 1),
        (lambda m, x, z: {"logits": m.a(z), "other": m.b(x)}, "logits"),
    ],
)
def test_structured_outputs_keep_their_structure(pack, key):
    plugin, outputs = HDFAPlugin(), []

    def criterion(output, y):
        outputs.append(output)
        return cross_entropy(output[key], y)

    strategy, benchmark = (
        naive(Unusual(pack), plugin, criterion=criterion, evaluator=EvaluationPlugin()),
        classic(),
    )
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.test_stream[0])
    assert (
        plugin.predictor().heads == ("a",)
        and type(outputs[-1]).__name__ == type(outputs[0]).__name__
    )
    torch.testing.assert_close(outputs[-1][key], plugin.predictor()(X[120:144]), atol=1e-3, rtol=0)


def stream(item, collate=None):
    def part(ids, seed):
        x, y = blobs(ids, seed=seed).tensors
        items = [item(a, int(b)) for a, b in zip(x, y, strict=True)]
        attributes = [DataAttribute(y.tolist(), "targets")]
        return AvalancheDataset([items], data_attributes=attributes, collate_fn=collate)

    groups = range(6), range(6, 10)
    return benchmark_from_datasets(train=[part(g, 0) for g in groups], test=[part(range(10), 1)])


class Collating(Naive):
    def make_train_dataloader(self, **_):
        data = self.adapted_dataset
        self.dataloader = DataLoader(data, self.train_mb_size, True, collate_fn=data.collate_fn)


class Keyed(Collating):
    """As Avalanche's own example feeds Hugging Face's models."""

    mb_x = property(lambda self: {k: v for k, v in self.mbatch.items() if k != "labels"})
    mb_y = property(lambda self: self.mbatch["labels"])

    def _unpack_minibatch(self):
        pass

    def forward(self):
        return self.model(**self.mb_x)

    def criterion(self):
        return cross_entropy(self.mb_output.logits, self.mb_y)


def words(x, y):
    return {"input_ids": torch.tensor([y + 1] * (2 + int(x[0] * 99) % 4) + [11]), "labels": y}


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    labels = torch.tensor([s["labels"] for s in samples])
    return transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    )


def pixels(x, y):
    return {"pixel_values": x.view(3, 2, 2).repeat(1, 2, 2), "labels": y}


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "num_labels": 10,
}


@pytest.mark.parametrize(
    ("name", "config", "item", "collate", "head"),
    [
        ("BertForSequenceClassification", {"vocab_size": 12}, words, pad, "classifier"),
        ("RobertaForSequenceClassification", {"vocab_size": 12}, words, pad, "classifier.out_proj"),
        (
            "ViTForImageClassification",
            {"image_size": 4, "patch_size": 2},
            pixels,
            None,
            "classifier",
        ),
    ],
)
def test_hugging_face_classifiers(name, config, item, collate, head):
    kind, plugin, benchmark = getattr(transformers, name), HDFAPlugin(), stream(item, collate)
    model = kind(kind.config_class(**SMALL | config))
    strategy = Keyed(
        model=model,
        **options(model, [plugin], evaluator=EvaluationPlugin(loss_metrics(stream=True))),
    )
    strategy.train(benchmark.train_stream, eval_streams=[])
    (loss,) = (
        v for k, v in strategy.eval(benchmark.test_stream).items() if k.startswith("Loss_Stream")
    )
    batch = dict((collate or torch.utils.data.default_collate)(list(map(item, X, Y.tolist()))))
    del batch["labels"]
    predictor = plugin.predictor()
    assert predictor.heads == (head,) and loss < 0.5 and max(logged(strategy, "distillation")) > 0
    assert accuracy(predictor(batch)) == accuracy(predictor(**batch)) > 0.9


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(12, 16, padding_idx=0), nn.Linear(16, 10)

    def forward(self, ids):
        return self.out(self.words(ids).sum(1) / 3)


def test_exemplars_of_another_length_still_reach_the_users_head():
    def collate(samples):
        ids, labels = zip(*samples, strict=True)
        return [nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor(labels)]

    def old_loss(exemplars):
        torch.manual_seed(0)
        model, benchmark = (
            Bag(),
            stream(lambda x, y: (torch.tensor([y + 1] + [11] * y), y), collate),
        )
        given = options(model, [HDFAPlugin(exemplars=exemplars)], train_epochs=10)
        run(Collating(model=model, **given), benchmark)
        x, y = collate([benchmark.test_stream[0].dataset[k] for k in range(144)])
        return float(cross_entropy(model(x), y).detach())

    assert old_loss(5) < 0.85 * old_loss(0)


def shift(x):
    return 1 - x.flip(-1)


class OnData(SupervisedPlugin):
    def __init__(self, pair):
        self.pair = pair

    def after_train_dataset_adaptation(self, strategy, **_):
        strategy.adapted_dataset = strategy.adapted_dataset.replace_current_transform_group(
            self.pair
        )

    after_eval_dataset_adaptation = after_train_dataset_adaptation


class OnBatches(SupervisedPlugin):
    def before_forward(self, strategy, **_):
        strategy.mbatch[0] = shift(strategy.mbatch[0])

    before_eval_forward = before_forward


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "other", [OnData((shift, None)), OnData((None, lambda y: 9 - y)), OnBatches()]
)
def test_statistics_see_what_another_plugin_feeds(other, order):
    assert protected(learning(mlp(), *[other, HDFAPlugin()][::order]), modern(**HARD))


def test_the_users_loss_stays_meaningful_in_evaluation():
    evaluator, benchmark = EvaluationPlugin(loss_metrics(stream=True)), classic()
    strategy = naive(
        mlp(), HDFAPlugin(), criterion=nn.CrossEntropyLoss(label_smoothing=0.1), evaluator=evaluator
    )
    strategy.train(benchmark.train_stream[0])
    for experience, limit in ((0, 3), (1, 30)):
        results = strategy.eval(benchmark.test_stream[experience])
        assert next(v for k, v in results.items() if k.startswith("Loss_Stream")) < limit


def test_a_convolution_is_a_head_too():
    model, plugin = torchvision.models.squeezenet1_1(num_classes=4), HDFAPlugin()
    nn.init.constant_(model.classifier[1].bias, 1.0)
    strategy = naive(model, plugin, optimizer=torch.optim.SGD(model.parameters(), 1e-5))
    assert run(strategy, classic((4,), per_class=12, shape=(3, 32, 32))) > 0.9
    assert plugin.predictor().heads == ("classifier.1",)


def test_the_predictor_rejects_unknown_inputs():
    plugin = HDFAPlugin()
    naive(mlp(), plugin).train(classic((4, 3, 3), per_class=60).train_stream[:2])
    predictor = plugin.predictor()
    rejected = predictor.is_unknown(X, false_rejection=0.05).float()
    assert rejected[Y < 7].mean() < 0.15 and rejected[Y >= 7].mean() > 0.9
    assert predictor.unknown_score(X)[Y >= 7].mean() > predictor.unknown_score(X)[Y < 7].max()

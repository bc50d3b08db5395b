"""Which layers are found in real architectures, and how they are pooled."""

from functools import partial

import pytest
import timm
import torch
import torchvision.models as tv
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins.continual.backbone import features_of
from hdfa_plugins.layers.harm import do_harm
from hdfa_plugins.layers.reading import Layer, as_tensor, from_tensor, pooled
from hdfa_plugins.layers.search import find_layers

IMAGES = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([7, 3, 4, 6, 2])
MASK = torch.arange(7) < LENGTHS[:, None]
IDS = torch.randint(2, 30, (5, 7), generator=torch.Generator().manual_seed(0)) * MASK
SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}


def found(network, head, *args, wanted="auto", **kwargs):
    def run():
        with evaluating(network), seeded(0):
            return features_of(network, [head], partial(network, *args, **kwargs)).last

    return find_layers(network, run, wanted)


def read(network, head, layers, *args, **kwargs):
    with evaluating(network):
        return features_of(network, [head], partial(network, *args, **kwargs), layers).joined


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 6, 3), nn.Conv2d(6, 8, 3)
        self.side, self.head = nn.Linear(6, 5), nn.Linear(8, 3)

    def forward(self, x):
        x = F.relu(self.b(F.max_pool2d(F.relu(self.a(x)), 2)))
        self.side(x.mean((2, 3)))
        return self.head(F.relu(self.c(F.max_pool2d(x, 2))).mean((2, 3)))


def convolutions():
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(True), nn.MaxPool2d(2))
        for a, b in ((3, 4), (4, 6), (6, 7), (7, 9))
    ]
    return nn.Sequential(*(m for block in blocks for m in block), nn.Flatten(), nn.Linear(36, 3))


def perceptron():
    hidden = nn.Linear(3072, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 8), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 3))


def tv_vit():
    return tv.VisionTransformer(32, 8, 12, 2, 16, 32)


def timm_vit(**changes):
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 6, "num_heads": 2}
    return timm.models.VisionTransformer(**options, **changes)


def hf_resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12, 16, 20], depths=[1, 2, 1, 1])
    return hf.ResNetForImageClassification(config)


def swin():
    return tv.SwinTransformer([2, 2], 8, [1, 1, 2, 1], [1, 1, 1, 1], [2, 2])


def convnext():
    return timm.models.ConvNeXt(depths=(1, 1, 2, 1), dims=(8, 12, 16, 20), patch_size=2)


@pytest.mark.parametrize(
    ("make", "head", "widths", "pooling"),
    [
        (tv.resnet18, "fc", {"layer2": 2 * 128, "layer3": 256}, "mean"),
        (tv.resnet50, "fc", {"layer2": 256, "layer3": 256}, "mean"),
        (tv.mobilenet_v2, "classifier.1", {"features.6": 2 * 32, "features.13": 96}, "mean"),
        (swin, "head", {"features.3": 2 * 16, "features.5": 2 * 32}, "mean"),
        (convnext, "head.fc", {"stages.1": 2 * 12, "stages.2": 16}, "mean"),
        (
            hf_resnet,
            "classifier.1",
            {"resnet.encoder.stages.1": 2 * 12, "resnet.encoder.stages.2": 16},
            "mean",
        ),
        (
            tv_vit,
            "heads.head",
            {"encoder.layers.encoder_layer_7": 2 * 16, "encoder.layers.encoder_layer_9": 2 * 16},
            "first",
        ),
        (timm_vit, "head", {"blocks.3": 2 * 16, "blocks.4": 2 * 16}, "first"),
        (
            partial(timm_vit, global_pool="avg"),
            "head",
            {"blocks.3": 16, "blocks.4": 16},
            "mean_after_first",
        ),
        (convolutions, "17", {"6": 2 * 6, "10": 2 * 7}, "mean"),
        (perceptron, "6", {"3": 9}, "mean"),
        (Functional, "head", {"a": 2 * 4, "b": 2 * 6}, "mean"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 3)), "1", {}, "mean"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_last_stages_are_found(make, head, widths, pooling):
    network = make()
    layers = found(network, head, IMAGES)
    assert {layer.name: layer.width for layer in layers} == widths
    assert all(layer.pooling == pooling for layer in layers)
    assert from_tensor(as_tensor(layers)) == layers
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())
    assert network.training


def test_a_map_and_its_centre_are_averaged_and_scaled_to_the_length_of_the_heads_input():
    network = Functional()
    last, a, _ = read(network, "head", found(network, "head", IMAGES), IMAGES).split([8, 8, 12], 1)
    maps = F.relu(network.a(IMAGES))
    means = torch.cat([maps.mean((2, 3)), maps[..., 7:23, 7:23].mean((2, 3))], 1)
    assert_close(a, F.normalize(means) * last.norm(dim=1, keepdim=True))
    assert_close(network.head(last), network(IMAGES))


def test_a_vision_transformer_gives_its_class_token_and_the_mean_of_its_patches():
    layer, _ = found(timm_vit(), "head", IMAGES)
    tokens = torch.randn(3, 17, 16)
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    assert_close(pooled(layer, tokens, None, tokens.dtype), expected)


@pytest.mark.parametrize("channels_first", [True, False])
def test_a_narrowed_map_keeps_its_whole_and_its_centre_apart(channels_first):
    maps = torch.randn(3, 7, 4, 9)
    layer = Layer("", channels_first, width=6, group=2, second="centre")
    given = maps if channels_first else maps.permute(0, 2, 3, 1)
    regions = maps[:, :6], maps[:, :6, 1:3, 2:7]
    expected = torch.cat([region.reshape(3, 3, -1).mean(2) for region in regions], 1)
    assert_close(pooled(layer, given, None, maps.dtype), expected)


class Texts(nn.Module):
    """It finds the padding by itself, so no argument is called a mask."""

    def __init__(self, pooling):
        super().__init__()
        self.embedding, self.head, self.pooling = nn.Embedding(30, 16), nn.Linear(16, 3), pooling
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3)

    def forward(self, ids):
        real = ids != 0
        x = self.encoder(self.embedding(ids), src_key_padding_mask=~real)
        if self.pooling == "last":
            return self.head(x[torch.arange(len(x)), real.sum(1) - 1])
        return self.head((x * real[:, : x.shape[1], None]).sum(1) / real.sum(1, keepdim=True))


class Sentences(nn.Module):
    def __init__(self):
        super().__init__()
        config = hf.BertConfig(vocab_size=30, num_hidden_layers=3, **SMALL)
        self.bert, self.head = hf.BertModel(config), nn.Linear(16, 3)

    def forward(self, ids, attention_mask=None):
        x, mask = self.bert(ids, attention_mask)[0], attention_mask[..., None]
        return self.head((x * mask).sum(1) / mask.sum(1))


def bert():
    return hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=30, num_hidden_layers=3, **SMALL)
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("make", "head", "pooling", "padded"),
    [
        (partial(Texts, "mean"), "head", "mean", True),
        (partial(Texts, "last"), "head", "last", True),
        (Sentences, "head", "mean", True),
        (Sentences, "head", "mean", False),
        (bert, "classifier", "first", True),
    ],
)
def test_tokens_are_pooled_as_the_model_pools_them_and_padding_changes_nothing(
    make, head, pooling, padded
):
    network = make()

    def inputs(ids):
        return (ids,) if isinstance(network, Texts) else (ids, (ids != 0).long())

    layers = found(network, head, *inputs(IDS if padded else IDS[:, :2]))
    assert [layer.pooling for layer in layers] == [pooling] * 2
    together = read(network, head, layers, *inputs(IDS))
    alone = [read(network, head, layers, *inputs(IDS[[k], :n])) for k, n in enumerate(LENGTHS)]
    assert_close(together, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_a_mask_is_found_whether_it_is_given_by_name_or_by_place():
    network = Sentences()
    layers = found(network, "head", IDS, attention_mask=MASK.long())
    by_name = read(network, "head", layers, IDS, attention_mask=MASK.long())
    assert torch.equal(by_name, read(network, "head", layers, IDS, MASK.long()))


def test_a_backbone_that_runs_without_gradients_has_layers_too():
    network = convolutions().requires_grad_(False)
    with torch.inference_mode():
        assert len(found(network, "17", IMAGES)) == 2


@pytest.mark.parametrize(
    ("make", "head", "name", "cause"),
    [
        (Functional, "head", "d", r"'d' of layers= does not exist. The last stages are 'c'"),
        (Functional, "head", "side", "that leads to the features"),
        (Functional, "head", "head", "that leads to the features"),
        (tv.resnet18, "fc", "layer1.0.relu", "runs 2 times"),
    ],
)
def test_a_named_layer_that_cannot_be_read_is_refused(make, head, name, cause):
    with pytest.raises(ValueError, match=cause):
        found(make(), head, IMAGES, wanted=[name])


def test_named_layers_keep_their_order_and_their_whole_width():
    layers = found(tv.resnet50(), "fc", IMAGES, wanted=["layer3", "layer1.0"])
    assert [(layer.name, layer.width) for layer in layers] == [("layer3", 1024), ("layer1.0", 512)]


def test_layers_do_harm_only_if_they_drown_the_classes():
    labels = torch.arange(10).repeat(20)
    last, useful = (torch.randn(10, 8)[labels] + 0.9 * torch.randn(200, 8) for _ in range(2))
    assert do_harm(torch.cat([last, torch.randn(200, 600)], 1), labels, (600,))
    assert not do_harm(torch.cat([last, useful], 1), labels, (8,))

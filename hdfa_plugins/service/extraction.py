"""Turning images into features with a timm backbone."""

import difflib
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import progress, require_memory
from hdfa_plugins.data import FeatureSet, ImageSet


def extract_features(
    images: ImageSet,
    backbone: str,
    *,
    size: int | None = None,
    batch_size: int = 64,
    device: str | torch.device = "cpu",
    pretrained: bool = True,
) -> FeatureSet:
    """Pool each image through `backbone`, prepared as its weights expect, at `size` px if given."""
    import timm

    if batch_size < 1 or (size is not None and size < 1):
        raise ValueError(f"The batch size ({batch_size}) and image size ({size}) must be positive.")
    model, config = load_backbone(backbone, size, pretrained)
    model.to(device)
    prepare = timm.data.create_transform(**config)

    @torch.no_grad()
    def embed(rows: range) -> Tensor:
        batch = torch.stack([prepare(images.image(row)) for row in rows])
        return model(batch.to(device, memory_format=torch.channels_last)).flatten(1).float().cpu()

    rows = range(len(images))
    width = embed(rows[:1]).shape[1]
    require_memory(
        4 * len(rows) * width,
        f"{len(rows):,} features of {width} dimensions",
        "Use fewer images or a narrower backbone.",
    )
    features = torch.empty(len(rows), width)
    for start in progress(rows[::batch_size], "Extracting features"):
        features[start : start + batch_size] = embed(rows[start : start + batch_size])
    return FeatureSet(features, images.labels, images.class_names, images.is_train, images.split)


def load_backbone(
    name: str, size: int | None, pretrained: bool = True
) -> tuple[nn.Module, dict[str, Any]]:
    """The network in eval mode, and how its images are prepared."""
    import timm

    model = _create(name, size, pretrained).eval()
    config = timm.data.resolve_model_data_config(model)
    return model, config | ({} if size is None else {"input_size": (3, size, size)})


def _create(backbone: str, size: int | None, pretrained: bool) -> nn.Module:
    import timm

    # A name with a colon is a repository or a folder, such as hf-hub:timm/resnet18.a1_in1k.
    if ":" not in backbone and not timm.is_model(backbone):
        close = difflib.get_close_matches(backbone, timm.list_models(pretrained=True), cutoff=0.4)
        raise ValueError(
            f"timm has no backbone {backbone!r}. Try {' or '.join(close or ['resnet18.a1_in1k'])}."
        )

    def create(**options: Any) -> nn.Module:
        # Weights are drawn before they are loaded, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return timm.create_model(backbone, pretrained=pretrained, num_classes=0, **options)

    try:
        model: Any = create()
        # A transformer's position embeddings are built for one size.
        if size is not None and model.pretrained_cfg.get("fixed_input_size"):
            model = create(img_size=size)
    except Exception as error:  # The hub client's errors have no common base class.
        raise ValueError(
            f"timm could not load {backbone!r} ({error}). Check the name, the size and the network "
            "connection, or give local-dir:FOLDER for weights on disk."
        ) from error
    return model.to(memory_format=torch.channels_last)

"""A stored classifier as one ONNX file, which runs without this package."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.service import extraction
from hdfa_plugins.service.stored import backbone_of
from hdfa_plugins.tasks.incremental.hdfa import HDFA, snapshot_of

FORMAT_VERSION = 1
_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_LARGEST = 2**31 - 2**24  # bytes, in one protocol buffer


class _Both(nn.Module):
    def __init__(self, front: nn.Module, logits: Any) -> None:
        super().__init__()
        self.front, self.logits = front, logits

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.front(x)
        return self.logits(features), self.logits.unknown_score(features)


class _Normalise(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.mean, self.std = (
            nn.Buffer(torch.tensor(config[key])[:, None, None]) for key in ("mean", "std")
        )

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def export_onnx(model: HDFA, path: Path, with_backbone: bool = True) -> str:
    """Write the file, and say what it takes."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError("Exporting needs two more packages: pip install onnx onnxscript")
    now = snapshot_of(model)
    logits, backbone = model.module().cpu(), backbone_of(model) if with_backbone else None
    metadata: dict[str, Any] = {"format_version": FORMAT_VERSION, "classes": model.classes}
    name, front, shape = "features", nn.Sequential(), [now.model.classifier.in_features]
    if backbone is not None:
        network, config = extraction.load_backbone(*backbone)
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        name, shape = "images", list(config["input_size"])
        front = nn.Sequential(_Normalise(config), network, nn.Flatten())
        side = int(shape[-1] / config["crop_pct"])
        metadata["backbone"] = backbone[0]
        metadata["images"] = {"resize": side, "crop": shape[-1], "filter": config["interpolation"]}
    elif now.columns:
        metadata["columns"] = now.columns
    both, example = _Both(front, logits).eval(), torch.rand(3, *shape, generator=torch.Generator())
    if (size := sum(t.nbytes for t in both.state_dict().values())) > _LARGEST:
        raise ValueError(f"An ONNX file holds 2 GB, and this is {size / 1e9:.1f}. Lower `rank`.")
    with torch.no_grad():
        both(example)  # A backbone that does not suit the classifier is refused in plain words.
    metadata["unknown_thresholds"] = {str(rate): now.threshold(rate) for rate in _RATES}
    with _quietly():
        program = torch.onnx.export(
            both,
            (example,),
            input_names=[name],
            output_names=["logits", "unknown_score"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
    with atomic_path(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
    return f"{name} of shape (batch, {', '.join(map(str, shape))})"


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)

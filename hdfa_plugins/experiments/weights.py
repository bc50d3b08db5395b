"""A user's trained weights, loaded into a recipe's backbone."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hdfa_plugins._support.messages import some
from hdfa_plugins._support.storage import Tensors
from hdfa_plugins._support.structures import leaves, under
from hdfa_plugins.data.checks import reading
from hdfa_plugins.experiments.backbones import Backbone, make_backbone

_COUNTER = "num_batches_tracked"  # Batch normalisation does without it, and some files lack it.


def trained_backbone(path: Path, name: str, size: int) -> Backbone:
    """The backbone `name` for images of `size` px, with the weights that the file holds.

    The layers may have our names or their `aliases`, after any prefix such as `module.convnet.`.
    Whatever else the file holds, such as a head, is ignored.
    """
    backbone = make_backbone(name, size=size)
    wanted = backbone.layers.state_dict()
    with reading(path) as source:
        stored = _read(source)
        found = dict(_candidates(backbone, stored))
        whole = {at: own for at, own in found.items() if not _faults(own, wanted)}
        if len(whole) > 1:
            raise ValueError(
                f"it holds {len(whole)} networks, which begin at {some(whole)}. Save one alone."
            )
        if not whole:
            faults = min((_faults(own, wanted) for own in found.values()), key=len, default=[])
            cause = some(faults, 3, str) if faults else f"its tensors are {some(stored, 3)}"
            raise ValueError(
                f"it holds no {name} for {size} px images, which is this recipe's backbone: "
                f"{cause}. Choose the --recipe and --size that these weights belong to."
            )
        (weights,) = whole.values()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise ValueError("the weights hold NaN or infinity. Train the network again.")
    backbone.layers.load_state_dict(wanted | weights)
    return backbone


def _read(path: Path) -> Tensors:
    """Every tensor of the file, under the keys that lead to it. Reading runs no code."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        content = torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(
            "this is no state dict, or it is cut short. Save `model.state_dict()`, and no other "
            "objects, with torch.save or as a .safetensors file."
        ) from error
    named = leaves(content).items()
    return {".".join(map(str, keys)): leaf for keys, leaf in named if isinstance(leaf, Tensor)}


def _candidates(backbone: Backbone, stored: Tensors) -> Iterator[tuple[str, Tensors]]:
    """Each key that could be the backbone's first, with the layers there under our own names."""
    ours = [name for name, _ in backbone.layers.named_children()]
    first = next(iter(backbone.layers.state_dict())).removeprefix(ours[0])
    for names in ([f"layers.{name}" for name in ours], *backbone.aliases):
        for start in (key for key in stored if f".{key}".endswith(f".{names[0]}{first}")):
            prefix = start.removesuffix(names[0] + first)
            layers = {
                f"{our}.{key}": tensor
                for our, their in zip(ours, names, strict=True)
                for key, tensor in under(f"{prefix}{their}.", stored).items()
            }
            yield start, layers


def _faults(given: Tensors, wanted: Tensors) -> list[str]:
    """How the layers differ. A deeper network lacks nothing, and shows only by its extras."""
    faults = []
    for key in wanted | given:
        if key not in wanted:
            faults.append(f"it has an extra layers.{key}")
        elif key not in given:
            faults += [] if key.endswith(_COUNTER) else [f"it lacks layers.{key}"]
        elif given[key].shape != wanted[key].shape:
            shapes = tuple(given[key].shape), tuple(wanted[key].shape)
            faults.append(f"layers.{key} has the shape {shapes[0]}, not {shapes[1]}")
    return faults

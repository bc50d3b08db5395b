"""The tensors of a model as a file holds them: without padding, or what can be derived."""

import torch

from hdfa_plugins._support.storage import Tensors
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings


def new_model(dim: int, settings: Settings) -> Model:
    return Model(HyperbolicClassifier(dim, readout=settings.readout), settings).eval()


def pack(model: Model) -> Tensors:
    if not model.estimator.stores_density:
        model = model.fork()
        model.classifier.fit.forget()
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    factor, pooled = tensors["statistics.factor"], tensors["statistics.pooled"]
    tensors["statistics.filled"] = filled = factor.any(-1)
    tensors["statistics.factor"] = factor[filled]
    tensors["statistics.pooled"] = pooled[torch.ones_like(pooled, dtype=torch.bool).tril()]
    tensors["statistics.probes"] = tensors["statistics.probes"].bfloat16()
    return tensors


def unpack(tensors: Tensors, settings: Settings, classes: int) -> Model:
    dim, filled = tensors["statistics.mean"].shape[1], tensors.pop("statistics.filled")
    model = new_model(dim, settings)
    factor, pooled = torch.zeros(*filled.shape, dim), torch.zeros(dim, dim)
    factor[filled] = tensors.pop("statistics.factor")
    pooled[torch.ones_like(pooled, dtype=torch.bool).tril()] = tensors["statistics.pooled"]
    tensors["statistics.pooled"] = pooled + pooled.tril(-1).mT
    tensors["statistics.factor"] = factor[:0]  # The largest by far, so it is not copied.
    model.load_state_dict(tensors)
    model.statistics.factor = factor
    sizes = {len(t) for t in (model.statistics, model.statistics.mean, model.classifier.weight)}
    if sizes != {classes}:
        raise ValueError(f"it names {classes} classes, but holds {max(sizes - {classes})}")
    if not model.estimator.stores_density:
        model.read_out()
    return model

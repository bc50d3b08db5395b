"""The tensors of a model as a file holds them: without padding, or what plain algebra gives."""

import torch

from hdfa_plugins._support.storage import Tensors, under
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.unknown import unfitted_judge


def pack(model: Model, judge: Model | None = None) -> Tensors:
    """`judge` gives the model's unknown score, and reads the same statistics."""
    tensors = _without_derived(model)
    if judge is not None and judge is not model:
        own = _without_derived(judge).items()
        tensors |= {f"judge.{name}": t for name, t in own if not name.startswith("statistics.")}
    factor, pooled = tensors["statistics.factor"], tensors["statistics.pooled"]
    tensors["statistics.filled"] = filled = factor.any(-1)
    tensors["statistics.factor"] = factor[filled]
    tensors["statistics.pooled"] = pooled[torch.ones_like(pooled, dtype=torch.bool).tril()]
    tensors["statistics.probes"] = tensors["statistics.probes"].bfloat16()
    return tensors


def unpack(tensors: Tensors, settings: Settings, classes: int) -> tuple[Model, Model]:
    """The model and its judge. What a file holds of their readouts is never estimated again."""
    stored = under("statistics.", tensors)
    dim, filled = stored["mean"].shape[1], stored.pop("filled")
    model = Model.of_width(dim, settings)
    factor, pooled = torch.zeros(*filled.shape, dim), torch.zeros(dim, dim)
    factor[filled] = stored["factor"]
    pooled[torch.ones_like(pooled, dtype=torch.bool).tril()] = stored["pooled"]
    # The factors are the largest by far, so they are not copied.
    stored |= {"pooled": pooled + pooled.tril(-1).mT, "factor": factor[:0]}
    model.statistics.load_state_dict(stored)
    model.statistics.factor = factor
    sizes = {len(model.statistics), len(stored["mean"]), len(tensors["classifier.weight"])}
    if sizes != {classes}:
        raise ValueError(f"it names {classes} classes, but holds {max(sizes - {classes})}")
    _load(model, tensors)
    if not (of_judge := under("judge.", tensors)):
        return model, model
    judge = unfitted_judge(model)
    if "classifier.weight" in of_judge:
        _load(judge, of_judge)
    else:
        judge.estimator.load_state_dict(under("estimator.", of_judge), strict=False)
        judge.refit()
    return model, judge


def _without_derived(model: Model) -> Tensors:
    engine = model.estimator
    derived = {f"classifier.fit.{engine.name}.{field}" for field in engine.derived}
    return {name: t.cpu() for name, t in model.state_dict().items() if name not in derived}


def _load(model: Model, tensors: Tensors) -> None:
    """All but the statistics, which the model has."""
    engine, classifier, state = model.estimator, model.classifier, under("classifier.", tensors)
    engine.load_state_dict(under("estimator.", tensors))
    model.meta_trained = tensors["meta_trained"]
    density = under(start := f"fit.{engine.name}.", state)
    if density:
        classifier.embedding.load_state_dict(under("embedding.", state))
        basis = state["fit.basis"].to(classifier.geometry)
        moments = engine.space.moments(classifier.embedding, model.statistics, basis)
        density = {n: t.to(basis) if t.is_floating_point() else t for n, t in density.items()}
        state |= {start + name: t for name, t in engine.derive(density, moments).items()}
    classifier.load_state_dict(state)
    if not len(classifier.fit.rows):
        model.read_out()

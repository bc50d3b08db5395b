"""The forms in which a classifier is shipped: as a module, and as the tensors of a file.

A file holds no padding, and nothing that plain linear algebra can restore.
"""

import torch
from torch import Tensor, nn

from hdfa_plugins._support.storage import Tensors, under
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.unknown import Detector, unfitted_judge

# The large arrays. A row of theirs is padding, or fits in bfloat16, or takes its full precision.
_BY_ROWS, _ROUNDED, _EXACT = ("factor", "part_offset"), 1, 2


class Logits(nn.Module):
    """Features to log-probabilities, in plain operations that `torch.export` can trace."""

    def __init__(self, classifier: HyperbolicClassifier, detector: Detector) -> None:
        super().__init__()
        self.classifier, self.detector = classifier, detector
        self.columns: Tensor
        self.register_buffer("columns", classifier.columns_by_id())
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        classifier = self.classifier
        return classifier.read(classifier.fitted(classifier.readout).logits, self.columns, features)

    def unknown_score(self, features: Tensor) -> Tensor:
        return self.detector(self.classifier, features)


def pack(model: Model, judge: Model | None = None) -> Tensors:
    """`judge` gives the model's unknown score, and reads the same statistics."""
    tensors = _without_derived(model)
    if judge is not None and judge is not model:
        own = _without_derived(judge).items()
        tensors |= {f"judge.{name}": t for name, t in own if not name.startswith("statistics.")}
    cut = tensors["statistics.cut"]
    tensors["statistics.cut"] = cut[torch.ones_like(cut, dtype=torch.bool).tril()]
    for name in _BY_ROWS:
        rows = tensors.pop(name := f"statistics.{name}")
        kinds = rows.any(-1).byte() + (rows != rows.bfloat16()).any(-1)
        tensors[f"{name}.kinds"], tensors[f"{name}.exact"] = kinds, rows[kinds == _EXACT]
        tensors[f"{name}.rounded"] = rows[kinds == _ROUNDED].bfloat16()
    return tensors


def unpack(tensors: Tensors, settings: Settings, classes: int) -> tuple[Model, Model]:
    """The model and its judge. What a file holds of their readouts is never estimated again."""
    stored = under("statistics.", tensors)
    model = Model.of_width(dim := stored["mean"].shape[1], settings)
    cut, large = torch.zeros(dim, dim), {}
    cut[torch.ones_like(cut, dtype=torch.bool).tril()] = stored["cut"].to(cut)
    for name in _BY_ROWS:
        kinds = stored.pop(f"{name}.kinds")
        large[name] = rows = torch.zeros(*kinds.shape, dim)
        rows[kinds == _ROUNDED] = stored.pop(f"{name}.rounded").to(rows)
        rows[kinds == _EXACT], stored[name] = stored.pop(f"{name}.exact").to(rows), rows[:0]
    model.statistics.load_state_dict(stored | {"cut": cut + cut.tril(-1).mT})
    for name, rows in large.items():  # Loading would copy them.
        setattr(model.statistics, name, rows)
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

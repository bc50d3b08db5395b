"""The forms in which a classifier is shipped: as a module, and as the tensors of a file.

A file holds no padding, and nothing that plain linear algebra can restore.

A file holds its density as plain arrays, so that no change to the ODEs or their inputs can alter
its answers. A learner must estimate every new support set, so its file holds its ODEs instead.
"""

import torch
from torch import Tensor, nn

from hdfa_plugins._migrations.state_dicts import upgrade
from hdfa_plugins._support.storage import Tensors
from hdfa_plugins._support.structures import under
from hdfa_plugins.core.distributions import DENSITIES
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import symmetric
from hdfa_plugins.core.unknown import Detector, unfitted_scorer

# The large arrays. A row of theirs is padding, or fits in bfloat16, or takes its full precision.
_BY_ROWS, _ROUNDED, _EXACT = ("factor", "subcluster_offset"), 1, 2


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


def pack(model: Model, scorer: Model | None = None) -> Tensors:
    """The tensors of a file. `scorer` gives the model's unknown score, from the same statistics."""
    tensors = _without_derived(model)
    if scorer is not None and scorer is not model:
        others = _without_derived(scorer).items()
        tensors |= {f"scorer.{name}": t for name, t in others if not name.startswith("statistics.")}
    pooled = tensors["statistics.pooled_residual"]
    tensors["statistics.pooled_residual"] = pooled[_lower_triangle(len(pooled))]
    for name in _BY_ROWS:
        rows = tensors.pop(name := f"statistics.{name}")
        kinds = rows.any(-1).byte() + (rows != rows.bfloat16()).any(-1)
        tensors[f"{name}.kinds"], tensors[f"{name}.exact"] = kinds, rows[kinds == _EXACT]
        tensors[f"{name}.rounded"] = rows[kinds == _ROUNDED].bfloat16()
    return tensors


def unpack(tensors: Tensors, settings: Settings, classes: int) -> tuple[Model, Model]:
    """The model and its scorer. What a file holds of their readouts is never estimated again."""
    stored = under("statistics.", tensors)
    model = Model.of_width(dim := stored["mean"].shape[1], settings)
    lower, large = torch.zeros(dim, dim), {}
    lower[_lower_triangle(dim)] = stored["pooled_residual"].to(lower)
    for name in _BY_ROWS:
        kinds = stored.pop(f"{name}.kinds")
        large[name] = rows = torch.zeros(*kinds.shape, dim)
        rows[kinds == _ROUNDED] = stored.pop(f"{name}.rounded").to(rows)
        rows[kinds == _EXACT], stored[name] = stored.pop(f"{name}.exact").to(rows), rows[:0]
    model.statistics.load_state_dict(stored | {"pooled_residual": symmetric(lower)})
    for name, rows in large.items():  # Loading would copy them.
        setattr(model.statistics, name, rows)
    sizes = {len(model.statistics), len(stored["mean"]), len(tensors["classifier.weight"])}
    if sizes != {classes}:
        raise ValueError(f"it names {classes} classes, but holds {max(sizes - {classes})}")
    _load(model, tensors)
    if not (of_scorer := under("scorer.", tensors)):
        return model, model
    _load(scorer := unfitted_scorer(model), of_scorer)
    return model, scorer


def _lower_triangle(dim: int) -> Tensor:
    return torch.ones(dim, dim, dtype=torch.bool, device="cpu").tril()


def _without_derived(model: Model) -> Tensors:
    kind = model.classifier.fit.kind
    derived = {f"classifier.fit.{kind.name}.{field}" for field in kind.derived}
    return {name: t.cpu() for name, t in model.state_dict().items() if name not in derived}


def _load(model: Model, tensors: Tensors) -> None:
    """Load all but the statistics, which the model has, and fit whatever an older file lacks."""
    upgrade(model, tensors, "")
    classifier, state = model.classifier, under("classifier.", tensors)
    model.estimator.load_state_dict(under("estimator.", tensors), strict=bool(state))
    if not state:
        model.refit()
        return
    model.meta_trained = tensors["meta_trained"]
    for name, kind in DENSITIES.items():
        if kind.derived and (density := under(f"fit.{name}.", state)):
            classifier.transform.load_state_dict(under("transform.", state))
            basis = state["fit.basis"].to(classifier.geometry)
            density = {n: t.to(basis) if t.is_floating_point() else t for n, t in density.items()}
            derived = kind.derive(density, model.moments(basis=basis))
            state |= {f"fit.{name}.{field}": t for field, t in derived.items()}
    classifier.load_state_dict(state)
    if not len(classifier.fit.rows):
        model.refit(only=classifier.fit.rows)

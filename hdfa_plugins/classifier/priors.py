"""How common each class is taken to be, before a sample is seen."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

from hdfa_plugins.classifier.inputs import Label, plain_label
from hdfa_plugins.core.model import Model

Priors = Literal["equal", "observed"] | Mapping[Label, float]


def checked(priors: Any) -> Priors:
    if isinstance(priors, str) and priors in ("equal", "observed"):
        return priors  # type: ignore[return-value]
    if not hasattr(priors, "items"):
        raise ValueError(f"priors must be 'equal', 'observed' or {{label: share}}, not {priors!r}.")
    for name, share in priors.items():
        if not (isinstance(share, Real) and 0 < float(share) < math.inf):
            raise ValueError(f"The prior of {name!r} is {share!r}. Give a share above zero.")
    return {plain_label(name): float(share) for name, share in priors.items()}


def apply(priors: Priors, model: Model, names: Sequence[Label]) -> None:
    """Set them in the classifier. Shares need not sum to 1, and may name classes yet to come."""
    statistics = model.statistics
    if isinstance(priors, str):
        shares = statistics.mass[statistics.classes.argsort()][: 0 if priors == "equal" else None]
    elif lacking := [name for name in names if name not in priors]:
        raise ValueError(
            f"The priors lack the class {lacking[0]!r}. Set `priors` to a share for every class, "
            "or to 'equal' or 'observed'."
        )
    else:
        shares = statistics.mass.new_tensor([priors[name] for name in names])
    model.classifier.log_priors = (shares / shares.sum()).log()

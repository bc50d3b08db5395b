"""Who reads a setting. A field's type names its owner, and so says where the field can act."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
TaskName = Literal["classifier", "plugin", "episodes"]


class Owner(NamedTuple):
    where: str  # completes "It acts only …"
    acts: Callable[[Any, TaskName], object]  # given the settings


Plugin = Annotated[T, Owner("in HDFAPlugin", lambda s, task: task == "plugin")]
Incremental = Annotated[T, Owner("in HDFA and HDFAPlugin", lambda s, task: task != "episodes")]
Episodes = Annotated[T, Owner("in the episodic learners", lambda s, task: task == "episodes")]
Augmented = Annotated[T, Owner("with augment=True", lambda s, task: s.augment)]
Sampled = Annotated[T, Owner("with loss='sampled'", lambda s, task: s.loss == "sampled")]
Synthetic = Annotated[T, Owner("with pairs above 0", lambda s, task: s.augment and s.pairs)]
Meta = Annotated[T, Owner("with meta_steps above 0", lambda s, task: s.meta_steps)]
Refitted = Annotated[T, Owner("with refit=True", lambda s, task: s.refit)]
Staged = Annotated[T, Owner("with refit=False", lambda s, task: not s.refit)]

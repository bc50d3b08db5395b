"""The forms of HDFA that the comparisons run: our default, the paper's, and their ablations."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from hdfa_plugins.core.settings import Settings, TaskName, refuse_unused, unused_fields
from hdfa_plugins.episodic.zero_shot import zero_shot_settings

# Each task's default, and the paper's method for it.
_PRESETS: dict[str, tuple[Callable[..., Settings], Callable[..., Settings]]] = {
    "incremental": (Settings, Settings.paper),
    "fewshot": (Settings.episodic, Settings.paper_few_shot),
    "openset": (Settings.episodic, Settings.paper_open_set),
    "zeroshot": (zero_shot_settings, Settings.paper_zero_shot),
}


class Variant(NamedTuple):
    of_paper: bool
    changes: dict[str, Any]

    def settings(
        self, task: str, seed: int, changes: Mapping[str, Any] | None = None, brief: bool = False
    ) -> Settings:
        """What makes a method itself wins over the user's `changes`, and drops those it idles.

        If `brief`, the paper's open-set method trains as its few-shot one does, in a fifteenth of
        the episodes.
        """
        schedule = {}
        if brief and self.of_paper and task == "openset":
            short = vars(Settings.paper_few_shot())
            schedule = {name: value for name, value in short.items() if name.startswith("meta_")}
        preset = partial(_PRESETS[task][self.of_paper], **{"seed": seed, **schedule})
        idled = unused_fields(preset(**{**(changes or {}), **self.changes}), _owner(task))
        return preset(**{n: v for n, v in (changes or {}).items() if n not in idled} | self.changes)


def check_changes(task: str, methods: Iterable[str], changes: Mapping[str, Any]) -> None:
    """Refuse a change that none of the `methods` would read."""
    chosen = [VARIANTS[name].settings(task, 0, changes) for name in methods if name in VARIANTS]
    unread = [
        n for n in changes if all(n in unused_fields(settings, _owner(task)) for settings in chosen)
    ]
    for settings in chosen:
        refuse_unused(settings, _owner(task), unread)


def _owner(task: str) -> TaskName:
    return "plugin" if task == "incremental" else "episodes"


_NO_AUGMENTATION = {"pairs": 0, "flows": False, "augment": False}
VARIANTS = {
    "hdfa": Variant(False, {}),
    "no-aug": Variant(False, _NO_AUGMENTATION),
    "paper": Variant(True, {}),
    "hfa": Variant(True, {"pairs": 0}),
    "paper-no-aug": Variant(True, _NO_AUGMENTATION),
    "inf-aug": Variant(True, {"pairs": 0, "flows": False, "learn_curvature": False}),
    "5-draws": Variant(True, {"pairs": 0, "loss": "sampled", "draws": 5}),
}
# The paper's ablation, from the bottom up. Its lower rungs run only where they are named.
LADDER = ("paper-no-aug", "inf-aug", "5-draws", "hfa", "paper")
ON_REQUEST = LADDER[:3]

"""Few-shot and open-set episodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from hdfa_plugins.compare._table import named, tabled
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.experiments.episodic.baselines import Own
from hdfa_plugins.experiments.episodic.comparison import METHODS, Comparison, SplitTasks, wrap
from hdfa_plugins.experiments.variants import check_changes
from hdfa_plugins.layers.search import Wanted, checked_layers
from hdfa_plugins.learn2learn import FewShotTasks
from hdfa_plugins.learn2learn._episodes import Count
from hdfa_plugins.learn2learn._few_shot import refuse_shared_classes

Choice = str | Callable[[Tensor, Tensor, Tensor], Tensor]


def compare_episodes(
    backbone: nn.Module | None,
    tasksets: Sequence[Any],
    shots: Count = 1,
    methods: Iterable[Choice] | Mapping[str, Choice] = ("hdfa", "protonet", "whitened"),
    *,
    ways: Count | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    open_set: bool = False,
    transductive: bool = False,
    skew: float | None = None,
    false_rejection: float | None = None,
    layers: Wanted = "auto",
    seed: int = 0,
    device: str | torch.device | None = None,
    **changes: Any,
) -> pd.DataFrame:
    """Score each method on the same episodes, through the same frozen backbone.

    Args:
        backbone: Turns samples into features. With None, the samples are features.
        tasksets: The training, validation and test classes: three learn2learn Tasksets, or data
            sets of (sample, label) pairs. Wrapped tasks are taken as they are.
        shots: Support samples a class, or a range. This, `ways`, `queries` and `skew` are as for
            `FewShotTasks`.
        methods: Names of bundled methods, or functions of your own that take one episode's support
            features, their labels and its query features, and return logits.
        episodes: Test episodes.
        open_set: Whether as many unknown classes as known ones also give queries.
        transductive: Whether HDFA and `whitened` get a second row, in which an episode's queries
            inform each other.
        false_rejection: The share of known queries to reject with `open_set`; by default 0.05.
        layers: As for `FewShotLearner`. Every method reads the same ones.
        seed: Of HDFA, and of the episodes, which are not those of `FewShotTasks` with this seed. To
            score a learner of your own on the same episodes, pass wrapped tasks.
        device: Where to compute; the backbone's device if left out.
        **changes: To HDFA's settings.

    Returns:
        A row for each method. docs/benchmarks.md explains the columns.

    Example, with three learn2learn Tasksets of different classes:

        table = compare_episodes(backbone, tasksets, shots=1, methods=["hdfa", "protonet"])
        print(table[["accuracy", "ci95"]])
    """
    if not (isinstance(tasksets, Sequence) and len(tasksets) == 3):
        raise ValueError("tasksets must be three: the training, validation and test classes.")
    if all(isinstance(own, FewShotTasks) for own in tasksets):
        if any((ways, queries, episodes, open_set, skew)) or shots not in (1, tasksets[2].shots):
            raise ValueError("Wrapped tasks have their own shape. Set it on them, and not here.")
        tasks = SplitTasks(*tasksets)
    else:
        tasks = wrap(tasksets, open_set, shots, seed, episodes, skew, ways=ways, queries=queries)
    for (a, first), (b, second) in combinations(tasks._asdict().items(), 2):
        refuse_shared_classes(first, second, f"{a} and {b}")
    chosen, task = named(methods, METHODS), "openset" if tasks.test.unknown else "fewshot"
    Settings(**changes)
    check_changes(task, [m for m in chosen.values() if isinstance(m, str)], changes)
    if false_rejection is not None and not tasks.test.unknown:
        raise ValueError("false_rejection is for open-set episodes. Pass open_set=True.")
    rate = 0.05 if false_rejection is None else false_rejection
    options = seed, rate, device, changes, transductive
    comparison = Comparison(tasks, backbone, *options, layers=checked_layers(layers))
    found = {name: m if isinstance(m, str) else Own(m) for name, m in chosen.items()}
    return tabled(lambda: comparison.results(found))

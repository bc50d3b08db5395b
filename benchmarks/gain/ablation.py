"""Each mechanism between a feature and its logit, switched off alone."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cost.timing import measure, within
from benchmarks.gain.ablation_tasks import (
    EPISODES,
    classifier_tasks,
    episode_scores,
    episode_tasks,
    fit_learner,
    plugin_scores,
    timed_work,
)
from benchmarks.gain.mechanisms import GUARDS, MECHANISMS, OF_THE_PLUGIN, SHORTCUTS, Mechanism
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, paired, write_section

Scores = dict[str, np.ndarray]  # on each task, by the column of the page


class Scorer:
    """It keeps what has been fitted with all mechanisms, and fits again only what it must."""

    def __init__(self, data: Path) -> None:
        self.tasks, self.episodes = classifier_tasks(data), episode_tasks(data)
        self.models = {name: [task.fit() for task in tasks] for name, tasks in self.tasks.items()}
        self.learners = {name: [*map(fit_learner, each)] for name, each in self.episodes.items()}

    def __call__(self, mechanism: Mechanism) -> Scores:
        """The scores without the mechanism, in the columns where it can act."""
        stage, changes, found = mechanism.stage, dict(mechanism.changes), {}
        columns = {"episodes": [], "unknown": ["Unknown inputs"]}.get(stage, list(self.tasks))
        with mechanism.off():
            for name in columns:
                pairs = zip(self.tasks[name], self.models[name], strict=True)
                # An edit that changes nothing makes a model estimate its classes again.
                found[name] = [
                    task.score(task.fit(**changes))
                    if stage in ("statistics", "settings")
                    else task.score(copy.copy(model).remove_classes([]))
                    for task, model in pairs
                ]
            for name, each in (
                self.episodes.items() if stage not in ("statistics", "unknown") else ()
            ):
                afresh = (fit_learner(tasks, **changes) for tasks in each)
                learners = self.learners[name] if stage == "estimator" else afresh
                found[name] = [*np.concatenate([*map(episode_scores, learners, each)])]
        return {name: np.array(scores) for name, scores in found.items()}


def score_plugin(data: Path, mechanism: Mechanism) -> Scores:
    with mechanism.off():
        return plugin_scores(data)


def gains_table(score: Callable[[Mechanism], Scores], mechanisms: Sequence[Mechanism]) -> str:
    whole = score(Mechanism("", "estimator"))
    rows = [["Score with all mechanisms", *(f"{scores.mean():.2f}" for scores in whole.values())]]
    for mechanism in mechanisms:
        found = score(mechanism)
        gains = (paired(whole[name] - found[name]) if name in found else "" for name in whole)
        rows.append([mechanism.name, *gains])
        print(*rows[-1], sep=" | ", flush=True)
    return markdown(["Mechanism", *whole], rows)


def shortcut_rows() -> Iterator[list[str]]:
    work = timed_work()
    for name, job, off in SHORTCUTS:
        costs = measure(work[job], within(off, work[job]), rounds=3)
        yield [name, job, *(f"{1e3 * cost.seconds:.1f}" for cost in costs)]


def main() -> None:
    data = arguments(__doc__).data
    with warnings.catch_warnings(action="ignore"):
        shortcuts = list(shortcut_rows())
        of_core = gains_table(Scorer(data), MECHANISMS)
        of_plugin = gains_table(partial(score_plugin, data), OF_THE_PLUGIN)
    write_section(
        "ablation",
        "Each mechanism alone",
        "Each cell is what a mechanism gains: the score with all of them, less that without this "
        "one, with its 95% interval over the column's tasks. A cell is empty where the mechanism "
        "cannot act. The ODEs are not trained again without a mechanism, so its gain is an upper "
        "bound. [The method](../../docs/method.md) explains each.",
        "The table decides what stays in the code, so it reads no test split. The queries are a "
        "fifth of the training rows. *Tables* and *Embeddings* are [the suite](suite.md) in its "
        "four regimes, and *Word counts* are of 30 CLINC150 classes. *Scarce classes* mixes "
        "classes of 100 samples with ones of 1 or 5, on CIFAR-100, Banking77 and CLINC150. "
        "*ResNet18s* are the last layer and the last three stages of three networks, on the "
        "CIFAR-100 classes that they did not train on. Those are balanced accuracies. *Unknown "
        f"inputs* is the AUROC with 40% of the classes untaught. *Episodes* are {EPISODES} each "
        "of CIFAR-FS's and FC100's validation classes, at 1 and at 5 shots. *ProtoNet's episodes* "
        "are 20-way and 1-shot, on Omniglot's validation characters and a network that was "
        "trained on episodes. The ODEs trained on Banking77, CLINC150 and those characters, and "
        "on none of the other data.",
        of_core,
        "### The plugin",
        "Final accuracies on held-out training rows, over several seeds of the small networks of "
        "[the comparison with freezing](plugin.md).",
        of_plugin,
        "### Shortcuts",
        "These are there to save time. Each cell is the median of three runs, in milliseconds.",
        markdown(["Shortcut", "Work", "With it", "Without it"], shortcuts),
        "### Guards",
        "These change nothing on clean data. Each has a test that fails without it.",
        markdown(["Guard", "Against", "Test"], [[*guard[:2], f"`{guard[2]}`"] for guard in GUARDS]),
    )


if __name__ == "__main__":
    main()

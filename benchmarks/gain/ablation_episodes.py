"""One change at a time, on few-shot and open-set episodes."""

import time
from typing import Any

from benchmarks.episodes.episode_tables import cifar, options, section, write_page
from hdfa_plugins.experiments import variants
from hdfa_plugins.experiments.episode_baselines import BASELINES
from hdfa_plugins.experiments.episodes import run_baseline, scores_of, split_tasks
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.learn2learn import FewShotLearner
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.method.settings import Settings

TASKS = [("FC100", 5, False), ("CIFAR-FS", 1, True)]
VARIANTS: dict[str, dict[str, Any]] = {
    "HDFA": {},
    "no flows and no augmentation": variants.VARIANTS["no-aug"].changes,
    "no flows": {"flows": False},
    "10 synthetic classes": {"pairs": 10},
    "curvature −0.3": {"curvature": -0.3},
    "distance readout": {"readout": "distance"},
    "no boost": {},
}


def main() -> None:
    args, sections = options(__doc__, episodes=1000), []
    for name, shots, open_set in TASKS:
        data, split = cifar(args.data, name)
        tasks = split_tasks(data, split, open_set, 5, shots, 15, args.episodes, args.seed)
        runs = {}
        for variant in ("whitened", *VARIANTS):
            start = time.perf_counter()
            if variant == "whitened":
                evaluation = run_baseline(BASELINES[variant], tasks, Encoder())
            else:
                settings = Settings.episodic(seed=args.seed, **VARIANTS[variant])
                learner = FewShotLearner(settings=settings)
                learner.fit(tasks.train, tasks.val, boost=variant != "no boost")
                evaluation = learner.evaluate(tasks.test)
            runs[variant] = evaluation, time.perf_counter() - start
        results = [Result(v, t, scores_of(e, runs["HDFA"][0])) for v, (e, t) in runs.items()]
        kind = "Open set" if open_set else "Few-shot"
        sections.append(section(f"{kind}: {name}, {shots}-shot", results))
    summary = (
        f"ImageNet ResNet18 features, test classes, 5 ways, {args.episodes:,} shared episodes, one "
        "training seed. Δ is the paired difference to HDFA. Each row changes one thing."
    )
    write_page("ablation_episodes", "Ablation on episodes", summary, sections)


if __name__ == "__main__":
    main()

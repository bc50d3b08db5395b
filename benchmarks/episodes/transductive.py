"""What queries gain by informing each other, when they are even, skewed or partly unknown."""

from itertools import product

from benchmarks.episodes.episode_tables import cifar, section, write_section
from benchmarks.inputs import SPLITS, arguments
from hdfa_plugins.experiments.episodic.comparison import run_episodes

KINDS = {"even": (None, False), "skewed": (2.0, False), "skewed, half unknown": (2.0, True)}


def main() -> None:
    args, sections = arguments(__doc__, seed=0, episodes=1000), []
    for name in SPLITS:
        data, split = cifar(args.data, name)
        for shots, (kind, (skew, open_set)) in product((1, 5), KINDS.items()):
            results = run_episodes(
                data,
                split,
                methods=("hdfa", "whitened"),
                transductive=True,
                skew=skew,
                open_set=open_set,
                shots=shots,
                episodes=args.episodes,
                seed=args.seed,
            )
            sections.append(section(f"{name}, {shots}-shot, {kind}", results))
    summary = (
        f"ImageNet ResNet18 features, test classes, 5 ways, 75 known queries, {args.episodes:,} "
        "shared episodes. Skewed episodes draw the classes' shares from Dirichlet(2). Δ is the "
        "paired difference to `whitened`, whose queries are answered one by one."
    )
    write_section("supports", "Queries that inform each other", summary, sections)


if __name__ == "__main__":
    main()

"""Five-way few-shot accuracy on ResNet18 features of CIFAR-100."""

from benchmarks.episodes.episode_tables import METHODS, cifar, section, write_section
from benchmarks.inputs import SPLITS, arguments
from hdfa_plugins.experiments.episodic.comparison import run_episodes


def main() -> None:
    args, sections = arguments(__doc__, seed=0, episodes=2000), []
    for name in SPLITS:
        data, split = cifar(args.data, name)
        for shots in (1, 5):
            results = run_episodes(
                data, split, methods=METHODS, shots=shots, episodes=args.episodes, seed=args.seed
            )
            sections.append(section(f"{name}, {shots}-shot", results))
    summary = (
        f"ImageNet ResNet18 features, test classes, 5 ways, 15 queries a class, {args.episodes:,} "
        "shared episodes. Δ is the paired difference to `whitened`. Seconds include training."
    )
    write_section("episodes", "Few-shot", summary, sections)


if __name__ == "__main__":
    main()

"""Few-shot open-set recognition on ResNet18 features of CIFAR-FS."""

from benchmarks.episodes.episode_tables import METHODS, cifar, section, write_page
from benchmarks.inputs import arguments
from hdfa_plugins.experiments.episodic.comparison import run_episodes


def main() -> None:
    args, sections = arguments(__doc__, seed=0, episodes=2000), []
    data, split = cifar(args.data, "CIFAR-FS")
    for shots in (1, 5):
        results = run_episodes(
            data,
            split,
            methods=METHODS,
            open_set=True,
            shots=shots,
            episodes=args.episodes,
            seed=args.seed,
        )
        sections.append(section(f"CIFAR-FS, {shots}-shot", results))
    summary = (
        "ImageNet ResNet18 features, test classes, 5 known and 5 unknown classes, 15 queries a "
        f"class, {args.episodes:,} shared episodes. Δ is the paired difference to `whitened`. Each "
        "threshold was set to reject 5% of the validation classes' known queries. Seconds include "
        "training."
    )
    write_page("openset", "Open set", summary, sections)


if __name__ == "__main__":
    main()

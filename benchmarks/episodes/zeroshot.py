"""Zero-shot and generalised zero-shot accuracy on ResNet50 features of 100 CUB species."""

from benchmarks.episodes.episode_tables import section, write_section
from benchmarks.inputs import arguments
from hdfa_plugins.data import read_xlsa17
from hdfa_plugins.experiments.episodic.zero_shot import run_zero_shot


def main() -> None:
    args = arguments(__doc__, seed=0)
    data = read_xlsa17(args.data / "cub100-resnet50")
    sections = [section(f"CUB, seed {args.seed}", run_zero_shot(data, seed=args.seed))]
    summary = (
        "ImageNet ResNet50 features of 73 seen and 27 unseen CUB species, with 312 attributes. "
        "Scores are per-class means. Δ is the paired difference to `whitened`, in T1 or H, with "
        "classes as the samples. The seed picks the seen samples that are held out for "
        "validation, and the training episodes. Seconds include training."
    )
    write_section("episodes", "Zero-shot", summary, sections)


if __name__ == "__main__":
    main()

"""Commands that compare methods. Each imports what it needs, so that `--help` stays quick."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from rich.console import Console
from typer import Context, Option

from hdfa_plugins.cli import options as o
from hdfa_plugins.experiments.results import Result, table, write_json


def demo(
    out: Annotated[Path, Option(help="Where to save the accuracy curves.")] = Path("hdfa-demo.png"),
    seed: o.Seed = 0,
) -> None:
    """Learn scikit-learn's digits in three experiences, with and without HDFA."""
    from hdfa_plugins.experiments.demo import run_demo
    from hdfa_plugins.experiments.pictures import check_figure_path, figures, save_figure

    o.check_outputs(out)
    check_figure_path(out)
    results = run_demo(seed)
    Console().print(table("Digits: 6 base classes + 2 steps", results))
    save_figure(figures(results)["accuracy"], out)
    print(f"The accuracy curves are in {out}")


def cil(
    context: Context,
    data: o.Data,
    base: Annotated[int | None, Option(help="Base classes. Half of them if left out.")] = None,
    steps: Annotated[int, Option(help="Experiences after the base one.")] = 5,
    methods: o.Methods = None,
    readout: Annotated[o.ReadoutName | None, Option(help="HDFA's readout.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Epochs an experience.")] = None,
    validate: Annotated[bool, Option(help="Score a held-out tenth of the training data.")] = False,
    recipe: o.Recipe = o.RecipeName.small,
    size: o.Size = None,
    changes: o.Changes = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
    json: o.Json = None,
    report: o.Report = None,
) -> None:
    """Class-incremental learning, through Avalanche."""
    from hdfa_plugins.data import FeatureSet, ZeroShotSet, open_data
    from hdfa_plugins.experiments import incremental
    from hdfa_plugins.experiments.incremental_recipes import FEATURES, RECIPES

    o.check_outputs(json, report)
    names, target = o.parse_methods(methods, incremental.METHODS), o.parse_device(device)
    overrides = o.parse_changes(changes) | ({"readout": readout.value} if readout else {})
    source = open_data(data, cache)
    if isinstance(source, ZeroShotSet):
        source = FeatureSet(source.features, source.labels, source.class_names, None)
    plan = FEATURES if isinstance(source, FeatureSet) else RECIPES[recipe]
    plan = replace(plan, step=replace(plan.step, epochs=epochs or plan.step.epochs))
    base = len(source.class_names) // 2 if base is None else base
    size = size or (64 if recipe == "paper" and "tiny" in data.lower() else 32)
    stream = incremental.open_stream(source, base, steps, size=size, validate=validate)
    results = incremental.run_incremental(
        stream, plan, names, seed=seed, device=target, changes=overrides, cache=cache / "runs"
    )
    used = {"base": base, "epochs": plan.step.epochs, "device": target}
    used |= {"hdfa": vars(incremental.hdfa_settings(plan, seed, overrides))}
    _report(context, f"{Path(data).name}: {base} base classes + {steps} steps", results, used)


def _episode_command(open_set: bool, summary: str) -> Any:
    def command(
        context: Context,
        data: o.Data,
        split: o.Split = None,
        ways: Annotated[int, Option(min=2, help="Known classes an episode.")] = 5,
        shots: Annotated[int, Option(min=1, help="Support samples a class.")] = 1,
        queries: Annotated[int, Option(min=1, help="Queries a class.")] = 15,
        episodes: Annotated[int, Option(min=2, help="Test episodes.")] = 2000,
        false_rejection: Annotated[
            float, Option(hidden=not open_set, help="The share of known queries to reject.")
        ] = 0.05,
        methods: o.Methods = None,
        recipe: o.Recipe = o.RecipeName.small,
        size: o.Size = None,
        changes: o.Changes = None,
        seed: o.Seed = 0,
        device: o.Device = None,
        cache: o.Cache = o.CACHE,
        json: o.Json = None,
        report: o.Report = None,
    ) -> None:
        from hdfa_plugins.experiments.episodes import METHODS, run_episodes

        o.check_outputs(json, report)
        names, target = o.parse_methods(methods, METHODS), o.parse_device(device)
        overrides, source = o.parse_changes(changes), _open_with_split(data, split, cache)
        features, preset = _as_features(source, command.__name__, recipe, size, seed, target, cache)
        results = run_episodes(
            features,
            source.split,
            open_set=open_set,
            methods=names,
            ways=ways,
            shots=shots,
            queries=queries,
            episodes=episodes,
            seed=seed,
            false_rejection=false_rejection,
            device=target,
            changes=preset | overrides,
            cache=cache / "runs",
        )
        title = f"{Path(data).name}: {ways}-way {shots}-shot, {episodes:,} episodes"
        _report(context, title, results, {"device": target})

    command.__name__, command.__doc__ = "openset" if open_set else "fewshot", summary
    return command


fewshot = _episode_command(False, "Few-shot classification, through learn2learn.")
openset = _episode_command(True, "Few-shot classification with as many unknown classes to reject.")


def zeroshot(
    context: Context,
    data: o.Data,
    attributes: Annotated[Path | None, Option(help="A row a class, unless DATA is xlsa17.")] = None,
    split: o.Split = None,
    methods: o.Methods = None,
    recipe: o.Recipe = o.RecipeName.small,
    size: o.Size = None,
    changes: o.Changes = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
    json: o.Json = None,
    report: o.Report = None,
) -> None:
    """Zero-shot and generalised zero-shot classification from class attributes."""
    from hdfa_plugins.data import open_data, read_attributes, train_test_mask, zero_shot_set
    from hdfa_plugins.data.zero_shot import ZeroShotSet
    from hdfa_plugins.experiments.zero_shot import METHODS, run_zero_shot

    o.check_outputs(json, report)
    names, target = o.parse_methods(methods, METHODS), o.parse_device(device)
    overrides = o.parse_changes(changes)
    if attributes is None:
        task = open_data(data, cache)
        if not isinstance(task, ZeroShotSet):
            raise ValueError(f"{data} has no class attributes. Pass --attributes FILE.")
        if split is not None:
            raise ValueError(
                f"{data} has its own split. Leave --split out, or pass --attributes too."
            )
    else:
        source = _open_with_split(data, split, cache)
        rows = read_attributes(attributes, source.class_names)
        if source.is_train is None:
            # Fixed before pretraining, so that the backbone never sees the seen classes' tests.
            source = replace(source, is_train=train_test_mask(source.labels, None, seed))
        features, preset = _as_features(source, "zeroshot", recipe, size, seed, target, cache)
        task, overrides = zero_shot_set(features, rows, source.split, seed), preset | overrides
    results = run_zero_shot(task, methods=names, seed=seed, device=target, changes=overrides)
    _report(context, f"{Path(data).name}: zero-shot", results, {"device": target})


def _open_with_split(data: str, split: Path | None, cache: Path) -> Any:
    """Features or images, with the given class split, or else their own, or else a random one."""
    from hdfa_plugins.data import FeatureSet, ZeroShotSet, open_data, random_split, read_split

    source = open_data(data, cache)
    if isinstance(source, ZeroShotSet):
        source = FeatureSet(source.features, source.labels, source.class_names, None)
    if split is not None:
        return replace(source, split=read_split(split, source.class_names))
    return replace(source, split=source.split or random_split(len(source.class_names), 0))


def _as_features(
    source: Any,
    task: str,
    recipe: str,
    size: int | None,
    seed: int,
    device: torch.device,
    cache: Path,
) -> tuple[Any, dict[str, Any]]:
    """The features, from a network pretrained on the base classes if need be, and its settings."""
    from hdfa_plugins.data import FeatureSet
    from hdfa_plugins.experiments.pretraining import episodic_changes, pretrained_features

    if not isinstance(source, FeatureSet):
        rows = torch.isin(source.labels, torch.tensor(source.split.train))
        rows &= source.is_train if task == "zeroshot" else True
        source = pretrained_features(
            source, rows, recipe, task, size=size, seed=seed, device=device, cache=cache / "runs"
        )
    return source, episodic_changes(recipe, task)


def _report(context: Context, title: str, results: Sequence[Result], used: dict[str, Any]) -> None:
    """Print the table, and write the files that the command was asked for."""
    console, drawn = Console(), table(title, results)
    # A table is never squeezed: a cut-off figure would be a wrong one.
    console.width = max(console.width, Console(width=500).measure(drawn).maximum)
    console.print(drawn)
    settings = {"command": context.info_name, **context.params, **used}
    json, report = settings.pop("json"), settings.pop("report")
    if json:
        write_json(Path(json), settings, results)
    if report:
        from hdfa_plugins.experiments.report import write_report

        write_report(report, title, settings, results)

"""Commands that compare methods."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from hdfa_plugins.cli import options as o
from hdfa_plugins.core.settings import ReadoutName, Settings

if TYPE_CHECKING:
    from hdfa_plugins.data import ClassSplit
    from hdfa_plugins.experiments.results import Result


def cil(
    context: Context,
    data: o.Data,
    base: Annotated[int | None, Option(help="Base classes. Half of them if left out.")] = None,
    steps: Annotated[int, Option(help="Experiences after the base one.")] = 5,
    shots: Annotated[int | None, Option(min=1, help="Samples of each later class.")] = None,
    seeds: Annotated[int, Option(min=1, help="Runs to average, from --seed up.")] = 1,
    methods: o.Methods = None,
    readout: Annotated[ReadoutName | None, Option(help="HDFA's readout.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Epochs an experience.")] = None,
    validate: Annotated[bool, Option(help="Score a held-out tenth of the training data.")] = False,
    recipe: o.CilRecipe = "small",
    backbone: Annotated[str | None, Option(help="For --recipe pretrained: a timm model.")] = None,
    weights: o.Weights = None,
    class_order: Annotated[
        Path | None, Option(help="The class names in their order of arrival, one a line.")
    ] = None,
    size: o.Size = None,
    changes: o.Changes = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
    json: o.Json = None,
    report: o.Report = None,
    latex: o.Latex = None,
) -> None:
    """Class-incremental learning, through Avalanche."""
    from hdfa_plugins.data import FeatureSet, ZeroShotSet, open_data, read_class_order
    from hdfa_plugins.experiments.incremental.methods import METHODS
    from hdfa_plugins.experiments.incremental.recipes import FEATURES, RECIPES, run_incremental
    from hdfa_plugins.experiments.incremental.streams import open_stream, usual_order

    o.check_outputs(json, report, latex, inputs=[data, backbone, weights, class_order])
    if backbone and recipe != "pretrained":
        raise ValueError("--backbone is for --recipe pretrained. Add that, or leave it out.")
    if weights and recipe == "pretrained":
        raise ValueError(
            "--weights is for the recipes that train a base network. Give --recipe pretrained its "
            "weights as --backbone local-dir:FOLDER."
        )
    names, overrides = o.parse_comparison("incremental", methods, METHODS, changes)
    overrides |= {"readout": readout} if readout else {}
    target, source = o.parse_device(device), open_data(data, cache)
    if isinstance(source, ZeroShotSet):
        source = FeatureSet(source.features, source.labels, source.class_names, None)
    _check_weights(weights, source)
    classes = source.class_names
    order = read_class_order(class_order, classes) if class_order else usual_order(len(classes))
    base = len(classes) // 2 if base is None else base
    plan = FEATURES if isinstance(source, FeatureSet) else RECIPES[recipe]
    plan = plan.for_classes(len(classes), base)
    if epochs:
        plan = replace(plan, step=replace(plan.step, epochs=epochs), stretches=False)
    plan = replace(plan, backbone=backbone) if backbone and plan.pretrained else plan
    size = size or (64 if plan.backbone == "resnet18" and "tiny" in data.lower() else plan.size)
    stream = open_stream(source, base, steps, size=size, validate=validate, order=order)
    options: Any = {"device": target, "changes": overrides, "cache": cache / "runs"}
    options |= {"seed": seed, "seeds": seeds, "shots": shots, "weights": weights}
    run = partial(run_incremental, stream, plan, names, **options)
    used = {"base": base, "epochs": plan.step.epochs, "device": target}
    used |= {"hdfa": vars(replace(Settings(seed=seed), **overrides))}
    used |= {"classes": [classes[k] for k in order]}
    title = f"{Path(data).name}: {base} base classes + {steps} steps"
    _report(context, title + (f", {shots}-shot" if shots else ""), run, used)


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
            float, Option(help="The share of known queries to reject.")
        ] = 0.05,
        transductive: Annotated[
            bool, Option("--transductive", help="Add rows in which the queries inform each other.")
        ] = False,
        skew: Annotated[
            float | None, Option(min=0.01, help="Share the queries out unevenly. 2 is usual.")
        ] = None,
        methods: o.Methods = None,
        recipe: o.Recipe = "small",
        epochs: Annotated[int | None, Option(min=1, help="On images: of pretraining.")] = None,
        weights: o.Weights = None,
        size: o.Size = None,
        changes: o.Changes = None,
        seed: o.Seed = 0,
        device: o.Device = None,
        cache: o.Cache = o.CACHE,
        json: o.Json = None,
        report: o.Report = None,
        latex: o.Latex = None,
    ) -> None:
        from hdfa_plugins.experiments.episodic.comparison import METHODS, run_episodes

        o.check_outputs(json, report, latex, inputs=[data, split, weights])
        names, overrides = o.parse_comparison(command.__name__, methods, METHODS, changes)
        target, source = o.parse_device(device), _open_with_split(data, split, cache)
        _check_weights(weights, source)
        _check_classes(source.split, 2 * ways if open_set else ways)
        how: Any = {"size": size, "seed": seed, "device": target, "weights": weights}
        features = _as_features(source, command.__name__, recipe, cache, epochs=epochs, **how)
        run = partial(
            run_episodes,
            features,
            source.split,
            open_set=open_set,
            methods=names,
            ways=ways,
            shots=shots,
            queries=queries,
            episodes=episodes,
            transductive=transductive,
            skew=skew,
            seed=seed,
            false_rejection=false_rejection,
            device=target,
            changes=overrides,
            brief=recipe != "paper",
            cache=cache / "runs",
        )
        title = f"{Path(data).name}: {ways}-way {shots}-shot, {episodes:,} episodes"
        title += f", skew {skew:g}" if skew else ""
        parts = source.split._asdict().items()
        classes = {part: [source.class_names[k] for k in labels] for part, labels in parts}
        _report(context, title, run, {"device": target, "classes": classes})

    command.__name__, command.__doc__ = "openset" if open_set else "fewshot", summary
    if not open_set:  # No query is unknown there, so Typer is not shown that flag.
        own = signature(command)
        shown = [p for p in own.parameters.values() if p.name != "false_rejection"]
        command.__signature__ = own.replace(parameters=shown)  # type: ignore[attr-defined]
    return command


fewshot = _episode_command(False, "Few-shot classification, through learn2learn.")
openset = _episode_command(True, "Few-shot classification with as many unknown classes to reject.")


def zeroshot(
    context: Context,
    data: o.Data,
    attributes: Annotated[Path | None, Option(help="A row a class, unless DATA is xlsa17.")] = None,
    split: o.Split = None,
    methods: o.Methods = None,
    recipe: o.Recipe = "small",
    size: o.Size = None,
    changes: o.Changes = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
    json: o.Json = None,
    report: o.Report = None,
    latex: o.Latex = None,
) -> None:
    """Zero-shot and generalised zero-shot classification from class attributes."""
    from hdfa_plugins.data import open_data, read_attributes
    from hdfa_plugins.data.zero_shot import ZeroShotSet
    from hdfa_plugins.experiments.dividing import train_test_mask, zero_shot_set
    from hdfa_plugins.experiments.episodic.zero_shot import METHODS, run_zero_shot

    o.check_outputs(json, report, latex, inputs=[data, attributes, split])
    names, overrides = o.parse_comparison("zeroshot", methods, METHODS, changes)
    target = o.parse_device(device)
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
        features = _as_features(
            source, "zeroshot", recipe, cache, size=size, seed=seed, device=target
        )
        task = zero_shot_set(features, rows, source.split, seed)
    run = partial(run_zero_shot, task, methods=names, seed=seed, device=target, changes=overrides)
    _report(context, f"{Path(data).name}: zero-shot", run, {"device": target})


def _open_with_split(data: str, split: Path | None, cache: Path) -> Any:
    """Features or images, with the given class split, or else their own, or else a random one."""
    from hdfa_plugins.data import FeatureSet, ZeroShotSet, open_data, read_split
    from hdfa_plugins.experiments.dividing import random_split

    source = open_data(data, cache)
    if isinstance(source, ZeroShotSet):
        source = FeatureSet(source.features, source.labels, source.class_names, None)
    if split is not None:
        return replace(source, split=read_split(split, source.class_names))
    return replace(source, split=source.split or random_split(len(source.class_names), 0))


def _check_classes(split: "ClassSplit", needed: int) -> None:
    """Before any pretraining, which may take hours."""
    if min(map(len, split)) < needed:
        train, val, test = map(len, split)
        raise ValueError(
            f"An episode needs {needed} classes, but the classes are divided into {train} for "
            f"training, {val} for validation and {test} for testing. Lower --ways, or divide them "
            "with --split FILE. Data without a split of its own is divided 64/16/20 at random."
        )


def _check_weights(weights: Path | None, source: Any) -> None:
    from hdfa_plugins.data import FeatureSet

    if weights and isinstance(source, FeatureSet):
        raise ValueError(
            "--weights is a network for images, and DATA holds features. Give the images, or leave "
            "it out."
        )


def _as_features(source: Any, task: str, recipe: str, cache: Path, **options: Any) -> Any:
    """The features, from a network pretrained on the base classes if need be."""
    import torch

    from hdfa_plugins.data import FeatureSet
    from hdfa_plugins.experiments.episodic.recipes import pretrained_features

    if not isinstance(source, FeatureSet):
        rows = torch.isin(source.labels, torch.tensor(source.split.train))
        rows &= source.is_train if task == "zeroshot" else True
        source = pretrained_features(source, rows, recipe, task, cache=cache / "runs", **options)
    return source


def _report(
    context: Context, title: str, run: Callable[[], Sequence["Result"]], used: dict[str, Any]
) -> None:
    """Run the comparison. If a method fails, those that finished are still reported."""
    from hdfa_plugins.experiments.results import Unfinished

    try:
        results = run()
    except Unfinished as unfinished:
        _write(context, title, unfinished.results, used | {"failed": unfinished.failures})
        raise
    _write(context, title, results, used)


def _write(context: Context, title: str, results: Sequence["Result"], used: dict[str, Any]) -> None:
    """Print the table, and write the files that the command was asked for."""
    from rich.console import Console

    from hdfa_plugins.experiments.report import write_latex
    from hdfa_plugins.experiments.results import table, write_json

    title = ", ".join([title, *(context.params["changes"] or ())])
    console, drawn = Console(), table(title, results)
    # A table is never squeezed: a cut-off figure would be a wrong one.
    console.width = max(console.width, Console(width=500).measure(drawn).maximum)
    console.print(drawn)
    settings = {"command": context.info_name, **context.params, **used}
    json, report, latex = map(settings.pop, ("json", "report", "latex"))
    if latex:
        write_latex(Path(latex), title, results)
    if json:
        write_json(Path(json), settings, results)
    if report:
        from hdfa_plugins.experiments.report import write_report

        write_report(report, title, settings, results)

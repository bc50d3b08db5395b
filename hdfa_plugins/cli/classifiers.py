"""Commands that make, use, judge, edit and export a stored classifier.

`predict` writes the columns `input`, `class` and `probability`; `class_2` and so on with `--top-k`;
and `unknown` and `unknown_score` with `--false-rejection`. A name that starts like a spreadsheet
formula gets a leading apostrophe. `evaluate --json` writes `accuracy`, `balanced_accuracy`, `ece`,
`samples`, `per_class`, `confused_pairs`, `reliability` and `unknown`.
"""

import csv
import json as json_format
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hdfa_plugins._support.atomic import atomic_path, one_writer
from hdfa_plugins.cli import options as o

if TYPE_CHECKING:
    from hdfa_plugins.classifier.hdfa import HDFA

_DEFAULT_OUT = Path("classifier.safetensors")
_SHOWN = 10  # classes and pairs that `evaluate` prints


def fit(
    data: o.Data,
    out: Annotated[
        Path | None, Option(help="The classifier to write.", show_default=str(_DEFAULT_OUT))
    ] = None,
    add_to: Annotated[Path | None, Option(help="A saved classifier to go on from.")] = None,
    replace: Annotated[bool, Option(help="With --add-to: DATA's classes start afresh.")] = False,
    backbone: o.Backbone = None,
    size: o.Size = None,
    labels: o.Labels = None,
    label_column: o.LabelColumn = None,
    ignore: o.Ignore = None,
    header: o.Header = None,
    changes: o.Changes = None,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
) -> None:
    """Fit a classifier to images or features, or add their samples to a saved one."""
    from hdfa_plugins.classifier.hdfa import HDFA
    from hdfa_plugins.classifier.inputs import label_array
    from hdfa_plugins.data import ImageSet
    from hdfa_plugins.service import notes, stored

    named, out = out is not None, out or _DEFAULT_OUT
    o.check_outputs(out, inputs=[data, labels, backbone])
    if replace and not add_to:
        raise ValueError("--replace replaces classes of a saved classifier. Name it with --add-to.")
    with one_writer(out):
        if not named and out.exists() and not (add_to and add_to.exists() and out.samefile(add_to)):
            raise ValueError(
                f"{out} exists, and would be replaced. Add to it with --add-to {out}, or name a "
                "file with --out, even this one."
            )
        model = _load(add_to, out) if add_to else HDFA(**o.parse_changes(changes))
        target, chosen = o.parse_device(device), notes.Backbone(backbone or o.BACKBONE, size)
        if add_to:
            saved = (notes.backbone_of(model, add_to) if backbone or size else None) or chosen
            other = backbone and (saved.folder or saved.name) != (chosen.folder or chosen.name)
            if changes or other or size not in (None, saved.size) or (size and saved is chosen):
                raise ValueError(
                    "--add-to keeps the saved backbone and settings. Leave the others out."
                )
        source, layout = _open(model, data, cache, labels, label_column, ignore, header)
        source, _ = stored.part_of(source, training=True)
        if not add_to and isinstance(source, ImageSet):
            model.notes = chosen.as_notes() | {"levels": {}}
        elif not add_to and layout:
            model.notes = {"table": layout._asdict()}
        if isinstance(source, ImageSet) and "levels" in notes.notes_of(model):
            model.notes["levels"] = source.shared_levels | model.notes["levels"]
        found = stored.features_for(model.to(target), add_to or out, source, target)
        names = label_array(stored.labels_for(model, found, learning=True))[found.labels.numpy()]
        model.add_classes(stored.table_of(found), names, replace=replace).save(out)
    print(f"Wrote a classifier of {len(model.classes):,} classes to {out}")


def predict(
    classifier: o.Classifier,
    data: Annotated[Path, Argument(help="An image, a folder of images, or a feature file.")],
    out: Annotated[Path | None, Option(help="Write the CSV here, not to the screen.")] = None,
    top_k: Annotated[int, Option(min=1, help="How many classes to give an input.")] = 1,
    false_rejection: Annotated[
        float | None,
        Option(help="Mark unknown inputs, and this share of known ones, such as 0.05."),
    ] = None,
    ignore: o.Ignore = None,
    header: o.Header = None,
    device: o.Device = None,
) -> None:
    """Give each image or feature its most probable classes, as CSV.

    Probabilities take all classes to be equally common, unless the classifier has other priors.
    """
    import numpy as np

    from hdfa_plugins.classifier.hdfa import snapshot_of
    from hdfa_plugins.data import ImageSet, list_images
    from hdfa_plugins.data.feature_tables import Layout
    from hdfa_plugins.data.sources import FEATURE_SUFFIXES, open_features
    from hdfa_plugins.service import notes, stored

    o.check_outputs(out, inputs=[classifier, data])
    target, source = o.parse_device(device), None
    model = _load(classifier, out).to(target)
    threshold = None if false_rejection is None else snapshot_of(model).threshold(false_rejection)
    if data.suffix.lower() in FEATURE_SUFFIXES and not data.is_dir():
        given, known = Layout(header, ignore=ignore or ()), notes.layout_of(model)
        found, _ = open_features(data, need_labels=False, exact=True, given=given, known=known)
    else:
        source = ImageSet.unlabelled(list_images(data))
        found = stored.features_for(model, classifier, source, target)
    features, names = stored.table_of(found), model.classes
    best, probabilities = stored.most_probable(model, features, top_k)
    columns = {"input": stored.input_names(source, np.arange(len(best)))}
    for k in range(best.shape[1]):
        suffix = f"_{k + 1}" if k else ""
        columns[f"class{suffix}"] = [names[column] for column in best[:, k]]
        columns[f"probability{suffix}"] = probabilities[:, k].tolist()
    if threshold is not None:
        scores = model.unknown_score(features)
        columns |= {"unknown": (scores > threshold).tolist(), "unknown_score": scores.tolist()}
    _write_csv(out, list(columns), zip(*columns.values(), strict=True))


def evaluate(
    classifier: o.Classifier,
    data: o.Data,
    report: Annotated[Path | None, Option(help="Write one HTML page here.")] = None,
    json: Annotated[Path | None, Option("--json", help="Write every score here.")] = None,
    false_rejection: Annotated[float, Option(help="The share of known inputs to reject.")] = 0.05,
    labels: o.Labels = None,
    label_column: o.LabelColumn = None,
    ignore: o.Ignore = None,
    header: o.Header = None,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
) -> None:
    """Score a classifier on labelled data: on its test part, if it has one."""
    from hdfa_plugins._support.messages import check_rate
    from hdfa_plugins.data import ImageSet
    from hdfa_plugins.service import stored

    o.check_outputs(report, json, inputs=[classifier, data, labels])
    check_rate(false_rejection)
    model = _load(classifier, report, json).to(target := o.parse_device(device))
    source, _ = _open(model, data, cache, labels, label_column, ignore, header)
    source, rows = stored.part_of(source, training=False)
    features = stored.features_for(model, classifier, source, target)
    found = stored.assess(model, features, false_rejection)
    _print_scores(found.scores, stored.headline(found.scores))
    if json:
        with atomic_path(json) as scratch:
            scratch.write_text(json_format.dumps({"format_version": 1} | found.scores, indent=2))
    if report:
        from hdfa_plugins.service.assessment_page import write_assessment

        title, images = f"{classifier.name} on {Path(data).name}", isinstance(source, ImageSet)
        inputs = stored.input_names(source, rows)
        write_assessment(report, title, found, inputs, source if images else None)


def classes(
    classifier: o.Classifier,
    remove: Annotated[list[str] | None, Option(help="A class to forget; repeat it.")] = None,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW; repeat it.")] = None,
    out: Annotated[Path | None, Option(help="Write the result here, not in place.")] = None,
) -> None:
    """List the classes and their counts, or remove and rename some."""
    from hdfa_plugins.classifier.hdfa import HDFA
    from hdfa_plugins.service.stored import as_labels

    if not (remove or rename or out):
        model = HDFA.load(classifier)
        return _write_csv(None, ["class", "samples"], zip(model.classes, model.counts, strict=True))
    o.check_outputs(out := out or classifier)
    with one_writer(out):
        model = _load(classifier, out)
        if remove:
            model.remove_classes(as_labels(model, remove))
        pairs = [_renaming(model, text) for text in rename or ()]
        if len(dict(pairs)) < len(pairs):
            raise ValueError("A class is renamed twice. Give each one new name.")
        model.rename_classes(dict(_renamed(model, *pair) for pair in pairs))
        model.save(out)
    return print(f"Wrote a classifier of {len(model.classes):,} classes to {out}")


def export(
    classifier: o.Classifier,
    out: Annotated[Path, Option(help="The ONNX file to write.")] = Path("classifier.onnx"),
    backbone: Annotated[bool, Option(help="Include the backbone, if there is one.")] = True,
) -> None:
    """Write an ONNX model that gives the logits and the unknown score."""
    from hdfa_plugins.service.notes import backbone_of
    from hdfa_plugins.service.onnx_export import export_onnx

    o.check_outputs(out, inputs=[classifier])
    model = _load(classifier, out)
    takes = export_onnx(model, out, backbone_of(model, classifier) if backbone else None)
    print(f"Wrote {out}, which takes {takes}")


def _load(path: Path, *outputs: Path | None) -> "HDFA":
    """A classifier, whose backbone on disk is an input that no output may replace."""
    from hdfa_plugins.classifier.hdfa import HDFA
    from hdfa_plugins.service.notes import folders_of

    model = HDFA.load(path)
    o.check_outputs(*outputs, inputs=folders_of(model, path))
    return model


def _open(
    model: "HDFA",
    data: str,
    cache: Path,
    labels: Path | None,
    column: str | None,
    ignore: list[str] | None,
    header: bool | None,
) -> tuple[Any, Any]:
    """Labelled data, and its layout if it is a table."""
    from hdfa_plugins.data.feature_tables import Layout
    from hdfa_plugins.data.sources import open_data, open_features
    from hdfa_plugins.service.notes import layout_of

    path, given = Path(data).expanduser(), Layout(header, column, ignore or ())
    if path.is_file() and path.suffix != ".mat":
        return open_features(path, exact=True, labels=labels, given=given, known=layout_of(model))
    if labels or given != Layout():
        raise ValueError(
            "--labels, --label-column, --ignore and --header are for feature files. Leave them out."
        )
    return open_data(data, cache), None


def _renamed(model: "HDFA", old: str, new: str) -> tuple[Any, Any]:
    """Among classes that have names, a new one is taken as it is written."""
    from hdfa_plugins.service.stored import as_labels

    before, after = as_labels(model, [old, new])
    return before, new if isinstance(before, str) else after


def _renaming(model: "HDFA", text: str) -> tuple[str, str]:
    """A name may itself hold an equals sign, so the split is where the left side is a class."""
    splits = [(text[:k], text[k + 1 :]) for k, mark in enumerate(text) if mark == "="]
    known = [pair for pair in splits if pair[0] in map(str, model.classes)] or splits[:1]
    if len(known) != 1 or not known[0][1]:
        raise ValueError(f"--rename takes OLD=NEW, and {text!r} does not read so in one way.")
    return known[0]


def _print_scores(scores: dict[str, Any], headline: Iterable[tuple[str, str]]) -> None:
    for name, value in headline:
        print(f"{name + ':':<40}{value:>8}")
    scored = sorted((c for c in scores["per_class"] if c["samples"]), key=lambda c: c["recall"])
    if scored:
        print("\nPrecision  Recall  Class, worst first")
    for own in scored[:_SHOWN]:
        precision = "-" if own["precision"] is None else f"{own['precision']:.1f}%"
        print(f"{precision:>9} {own['recall']:6.1f}%  {own['class']}")
    if scores["confused_pairs"]:
        print("\nMost confused")
    for pair in scores["confused_pairs"][:_SHOWN]:
        print(f"{pair['count']:>9}  {pair['class']} taken for {pair['predicted']}")


def _write_csv(out: Path | None, heading: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    lines = [heading, *(map(_as_text, row) for row in rows)]
    if out is None:
        return csv.writer(sys.stdout, lineterminator="\n").writerows(lines)
    options: Any = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with atomic_path(out) as scratch, scratch.open("w", **options) as file:
        return csv.writer(file, lineterminator="\n").writerows(lines)


def _as_text(value: object) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    if isinstance(value, float):
        return f"{value:.4f}"
    text = str(value)
    return f"'{text}" if not isinstance(value, int) and text.startswith(tuple("=+-@\t\r")) else text

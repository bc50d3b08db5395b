"""A stored classifier meeting a command's data: images or features, and labels of either type."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hdfa_plugins._support.messages import some
from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.classifier.inputs import Label
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.data.checks import identity
from hdfa_plugins.service import extraction
from hdfa_plugins.service.notes import backbone_of, notes_of
from hdfa_plugins.service.scores import classification_scores, percent


def features_for(model: HDFA, saved: Path, source: object, device: torch.device) -> FeatureSet:
    """`saved` is the classifier's file."""
    if isinstance(source, FeatureSet):
        return source
    if not isinstance(source, ImageSet):
        raise ValueError("An xlsa17 folder serves `hdfa zeroshot`. Give images or a feature file.")
    if (backbone := backbone_of(model, saved)) is None:
        raise ValueError(
            "This classifier was fitted to features, so it knows no backbone for images. "
            "Run `hdfa features` with the backbone that made them, and give that file."
        )
    # Deep images that the classifier has no scale for must not take one from their company.
    source = replace(source, levels=notes_of(model).get("levels") or {}, each_alone=True)
    return extraction.extract_features(source, backbone.name, size=backbone.size, device=device)


def part_of(source: Any, training: bool) -> tuple[Any, np.ndarray]:
    """The training or the test samples, where the data tells them apart, and their rows."""
    rows = np.arange(len(source.labels))
    if source.is_train is None or (source.is_train == training).all():
        return source, rows
    if not len(rows := rows[(source.is_train == training).numpy()]):
        if training:
            raise ValueError("The data marks no sample for training. Correct its is_train.")
        return source, np.arange(len(source.labels))
    changes: dict[str, Any] = {"labels": source.labels[rows], "is_train": None}
    if not isinstance(source, ImageSet):
        return replace(source, features=source.features[rows], **changes), rows
    boxes = source.boxes and [source.boxes[row] for row in rows]
    return replace(source, sources=[source.sources[r] for r in rows], boxes=boxes, **changes), rows


def table_of(found: FeatureSet) -> Any:
    """The features, under their headings if they have any."""
    if found.columns is None:
        return found.features
    import pandas as pd

    return pd.DataFrame(found.features.numpy(), columns=found.columns)


def labels_for(model: HDFA, found: FeatureSet, learning: bool = False) -> list[Label]:
    """Each class of the data as the model spells it, or else as a label of the model's type."""
    names, numbers = list(found.class_names), found.class_numbers
    unnamed = numbers is not None and names == [str(int(number)) for number in numbers]
    if not model.classes:
        return list(numbers if numbers and unnamed else names)
    typed = as_labels(model, names)
    if isinstance(model.classes[0], str) or not numbers:
        _refuse_other_case(typed, model.classes)
        return typed
    if unnamed or not any(isinstance(name, str) for name in typed):
        return list(numbers) if unnamed else typed
    if learning and (taken := set(numbers) & set(model.classes)):
        raise ValueError(
            f"The data names its classes, and the classifier only numbers its own, so "
            f"{some(n for n, k in zip(names, numbers, strict=True) if k in taken)} could be new "
            "or known. Name the classifier's classes with `hdfa classes --rename`, or leave "
            "class_names out of the data."
        )
    return list(numbers)


def _refuse_other_case(labels: list[Label], classes: list[Label]) -> None:
    """Single letters, and names that the data has in both forms, are classes of their own."""
    absent = {str(name).casefold(): name for name in set(classes) - set(labels)}
    for label in set(labels) - set(classes):
        if len(text := str(label)) > 1 and (known := absent.get(text.casefold())):
            raise ValueError(
                f"The data's {label!r} differs from the classifier's {known!r} only in letter "
                "case, so it could be that class or a new one. Spell them alike, or rename one."
            )


def as_labels(model: HDFA, texts: Iterable[str]) -> list[Label]:
    """Names from a file, a folder or the command line, for a model of any type of labels."""
    classes = model.classes
    known = {identity(name): name for name in classes} | {str(name): name for name in classes}

    def label(text: str) -> Label:
        if (found := known.get(text, known.get(identity(text)))) is not None:
            return found
        if isinstance(classes[0], bool) and text in ("True", "False"):
            return text == "True"
        whole = not isinstance(classes[0], str) and re.fullmatch(r"0|-?[1-9]\d*", identity(text))
        return int(whole[0]) if whole else text

    return list(map(label, texts))


def most_probable(model: HDFA, features: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each sample's `count` best classes, and their probabilities."""

    def read(logits: torch.Tensor) -> torch.Tensor:
        best = logits.log_softmax(-1).topk(min(count, len(model.classes)))
        return torch.stack([best.indices.to(best.values), best.values.exp()], 1)

    both = snapshot_of(model).answer(features, read)
    return both[:, 0].astype(np.int64), both[:, 1]


@dataclass(frozen=True)
class Assessment:
    """A classifier's answers on labelled data. `truth` is −1 for a class that it lacks."""

    classes: list[Label]
    truth: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    scores: dict[str, Any]


def assess(model: HDFA, found: FeatureSet, false_rejection: float) -> Assessment:
    """Samples of classes that the model lacks count only in the scores under "unknown"."""
    from sklearn.metrics import roc_auc_score

    column, names = {name: k for k, name in enumerate(model.classes)}, labels_for(model, found)
    truth = np.array([column.get(name, -1) for name in names])[found.labels.numpy()]
    features, known = table_of(found), truth >= 0
    predicted, confidence = (part[:, 0] for part in most_probable(model, features, 1))
    score = model.unknown_score(features)
    rejected = score > snapshot_of(model).threshold(false_rejection)
    scores = classification_scores(model.classes, truth[known], predicted[known], confidence[known])
    scores["samples"] = int(known.sum())
    scores["unknown"] = {
        "samples": int((~known).sum()),
        "classes": [names[k] for k in np.unique(found.labels.numpy()[~known])],
        "auroc": 100 * roc_auc_score(~known, score) if 0 < known.mean() < 1 else None,
        "detection": percent(rejected[~known].sum(), (~known).sum()),
        "false_rejection": percent(rejected[known].sum(), known.sum()),
        "false_rejection_asked": 100 * false_rejection,
    }
    return Assessment(model.classes, truth, predicted, confidence, scores)


def headline(scores: dict[str, Any]) -> list[tuple[str, str]]:
    """The scores that are single numbers, in words."""
    unknown, asked = scores["unknown"], scores["unknown"]["false_rejection_asked"]
    rows = [
        ("Accuracy", scores["accuracy"]),
        ("Balanced accuracy", scores["balanced_accuracy"]),
        ("Calibration error", scores["ece"]),
        (f"Known samples rejected ({asked:g}% asked)", unknown["false_rejection"]),
        ("Unknown samples rejected", unknown["detection"]),
        ("AUROC of unknown against known", unknown["auroc"]),
    ]
    return [
        ("Samples of known classes", f"{scores['samples']:,}"),
        ("Samples of unknown classes", f"{unknown['samples']:,}"),
        *((name, f"{value:.1f}%") for name, value in rows if value is not None),
    ]


def input_names(source: object, rows: np.ndarray) -> list[Any]:
    """What to call each sample: its file, or else its row."""
    paths = source.sources if isinstance(source, ImageSet) else rows
    return [p if isinstance(p, Path) else int(row) for p, row in zip(paths, rows, strict=True)]

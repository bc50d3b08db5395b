"""Meta-training and evaluation on zero-shot tasks."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.storage import ZERO_SHOT_LEARNER
from hdfa_plugins.classifier.inputs import label_array
from hdfa_plugins.core.estimators import ESTIMATORS
from hdfa_plugins.core.inner_loop import repeatable
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.episodic.attributes import AttributeRegression, Samples, class_accuracies
from hdfa_plugins.episodic.fitting import fit_zero_shot
from hdfa_plugins.episodic.zero_shot import AttributeLearner, zero_shot_settings
from hdfa_plugins.layers.reading import narrowed
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._episodes import ZeroShotEpisode, most
from hdfa_plugins.learn2learn._evaluation import ZeroShotEvaluation
from hdfa_plugins.learn2learn._layers import best_layers, narrowed_samples, zero_shot_merit
from hdfa_plugins.learn2learn._learner import Learner, refuse_overlap, require
from hdfa_plugins.learn2learn._tasks import ZeroShotTasks, attribute_matrix


class ZeroShotLearner(Learner[AttributeLearner]):
    """HDFA for classes that are known by their attributes alone.

    Args:
        backbone: Turns samples into features. Without one, the samples are features.
        settings: `Settings.episodic(readout="distance", meta_batch=2)` if left out.
        layers: The names of the backbone's submodules whose pooled outputs join the feature.
            "auto" finds two of its last stages, and keeps those that help on validation.
        device: Where to compute; the backbone's device if left out.
        workers: Processes that load episodes.
        show_progress: Whether to draw progress bars in a terminal.
        **changes: Single fields of `settings`.

    Example, with three learn2learn Tasksets and a dictionary from class id to vector:

        train, validation, unseen = (ZeroShotTasks(t, attributes) for t in tasksets)
        learner = ZeroShotLearner(backbone).fit(train, validation)
        print(learner.evaluate(unseen).t1)
    """

    _format, _transduces = ZERO_SHOT_LEARNER, False

    @property
    def seen_classes(self) -> list[Any]:
        return list(self._notes.get("seen", []))

    def fit(
        self, train: ZeroShotTasks, validation: ZeroShotTasks, *, backbone_lr: float = 0.0
    ) -> Self:
        """Meta-train with each training episode's classes held out as if unseen.

        The validation classes choose the regression, stop the training and set the seen-class
        penalty. They then join the seen classes. `backbone_lr` above 0 fine-tunes the backbone.
        """
        require(train, ZeroShotTasks, "train")
        require(validation, ZeroShotTasks, "validation")
        refuse_overlap(train.classes, validation.classes, "training and validation")
        _check_width(validation.attributes, train.attributes)
        if len(train.classes) < most(train.ways) + 2:
            raise ValueError(
                f"Holding {most(train.ways)} of the {len(train.classes)} training classes out "
                "leaves fewer than 2 to learn from. Ask for fewer ways, or add classes."
            )
        encoder = self._encoder
        settings = self.settings = self._plan(backbone_lr)
        row_of = {label: row for row, label in enumerate(train.classes)}

        def encode(episode: ZeroShotEpisode) -> tuple[Tensor, Tensor, Tensor]:
            rows = [row_of[label] for label in episode.classes.tolist()]
            hidden = torch.tensor(rows, device=encoder.device)
            return encoder(episode.query), episode.query_labels.to(encoder.device), hidden

        steps = encoder.training_episodes(train, settings.meta_steps, settings.meta_batch)
        with self._choosing_layers(), self._training(settings, backbone_lr) as training:
            self._trained, self.history = fit_zero_shot(
                *self._read_with_layers(train, validation),
                lambda: (samples_of(encoder, train), samples_of(encoder, validation)),
                ([encode(episode) for episode in step] for step in steps),
                training,
            )
        self._notes = {"seen": label_array(train.classes + validation.classes).tolist()}
        return self

    def evaluate(
        self, unseen: ZeroShotTasks, seen: ZeroShotTasks | None = None
    ) -> ZeroShotEvaluation:
        """Score every sample of the `unseen` classes; with test samples of `seen` ones, H too."""
        with seeded(self.settings.seed, self._encoder.device):
            return evaluate(self._core, self._encoder, self.seen_classes, unseen, seen)

    @torch.no_grad()
    def predict(
        self, query: Tensor, attributes: Mapping[Any, Any], *, generalised: bool = False
    ) -> np.ndarray:
        """The best class id of each sample among `attributes`; if `generalised`, seen ones too."""
        core, unseen, seen = self._core, tuple(attributes), self.seen_classes
        if not isinstance(attributes, Mapping) or not unseen:
            raise ValueError("Give the attributes as a dict from each unseen class to its vector.")
        refuse_overlap(seen, unseen, "seen and unseen")
        matrix = attribute_matrix(attributes, unseen)
        _check_width(matrix, core.attributes)
        with repeatable(core.settings, self._encoder.device):
            logits = core(self._encoder(query), matrix)
        first = 0 if generalised else len(seen)
        return label_array([*seen, *unseen][first:])[logits[:, first:].argmax(-1).cpu().numpy()]

    def _read_with_layers(
        self, train: ZeroShotTasks, validation: ZeroShotTasks
    ) -> tuple[Samples, Samples]:
        """Choose the layers, and give the training and the validation classes."""
        encoder, automatic = self._encoder, self._wanted == "auto"
        of_paper = ESTIMATORS[self.settings.estimator].in_ball  # It reads the last layer alone.
        found = encoder.find_layers(train, () if automatic and of_paper else self._wanted)
        seen, novel = samples_of(encoder, train), samples_of(encoder, validation)
        if not (automatic and found):
            return seen, novel
        encoder.reader.layers = best_layers(found, partial(zero_shot_merit, seen, novel))
        narrow = partial(narrowed, found, encoder.reader.layers)
        return narrowed_samples(narrow, seen), narrowed_samples(narrow, novel)

    def _defaults(self) -> Settings:
        return zero_shot_settings()

    def _build(self, dim: int) -> AttributeLearner:
        return AttributeLearner(dim, self.settings)


def samples_of(encoder: Encoder, tasks: ZeroShotTasks, everything: bool = False) -> Samples:
    return Samples(*encoder.classes(tasks, everything), tasks.attributes.to(encoder.device))


@torch.no_grad()
def evaluate(
    model: AttributeRegression,
    encoder: Encoder,
    seen_classes: list[Any],
    unseen: ZeroShotTasks,
    seen: ZeroShotTasks | None,
) -> ZeroShotEvaluation:
    require(unseen, ZeroShotTasks, "unseen")
    refuse_overlap(seen_classes, unseen.classes, "seen and unseen")
    _check_width(unseen.attributes, model.attributes)
    features, rows, attributes = samples_of(encoder, unseen, everything=True)
    rows = rows + len(seen_classes)
    if seen is not None:
        require(seen, ZeroShotTasks, "seen")
        row_of = {label: row for row, label in enumerate(seen_classes)}
        if strangers := [label for label in seen.classes if label not in row_of]:
            raise ValueError(
                f"{len(strangers)} of the {len(seen.classes)} classes in `seen` were not fitted, "
                f"such as class {strangers[0]!r}. Move them to `unseen`."
            )
        more, places, _ = samples_of(encoder, seen, everything=True)
        known = rows.new_tensor([row_of[label] for label in seen.classes])
        features, rows = torch.cat([features, more]), torch.cat([rows, known[places]])
    logits = model(features, attributes)
    scored = tuple(tasks._identity() for tasks in (unseen, seen) if tasks is not None)
    return ZeroShotEvaluation.of(class_accuracies(logits, rows, len(seen_classes)), scored)


def _check_width(attributes: Tensor, trained: Tensor) -> None:
    if attributes.shape[1] != trained.shape[1]:
        raise ValueError(
            f"These classes have {attributes.shape[1]} attributes each, and the training classes "
            f"{trained.shape[1]}. Describe all classes by the same attributes."
        )

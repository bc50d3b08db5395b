"""Meta-training and evaluation on few-shot and open-set tasks."""

import warnings
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from hdfa_plugins._support.devices import sent
from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins._support.messages import check_counts, check_rate
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.storage import FEW_SHOT_LEARNER, Tensors
from hdfa_plugins._support.structures import under
from hdfa_plugins.core.inner_loop import repeatable
from hdfa_plugins.episodic.fitting import measure_base_classes, meta_train_episodic, train_backbone
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.episodic.thresholds import SAMPLES
from hdfa_plugins.layers.reading import narrowed
from hdfa_plugins.learn2learn._encoder import Encoder, stack, within
from hdfa_plugins.learn2learn._episodes import Episode
from hdfa_plugins.learn2learn._evaluation import Evaluation, evaluate
from hdfa_plugins.learn2learn._head import HDFAHead, by_class, frozen
from hdfa_plugins.learn2learn._layers import best_layers, few_shot_merit, narrowed_batches
from hdfa_plugins.learn2learn._learner import Learner, refuse_overlap, require
from hdfa_plugins.learn2learn._tasks import FewShotTasks, root_dataset

VALIDATION_EPISODES = 240
_VALIDATION_NUMBERS = 2**26  # Larger episodes vary less, so fewer of them are held.


class Prediction(NamedTuple):
    labels: np.ndarray  # (Q,): the best class of each query, as the support named it
    classes: np.ndarray  # (ways,): the sorted labels, which are the columns of `logits`
    logits: Tensor  # (Q, ways)
    unknown_scores: Tensor  # (Q,)
    rejected: Tensor  # (Q,): above the calibrated threshold; all False if there is none


class FewShotLearner(Learner[EpisodicLearner]):
    """HDFA for few-shot and open-set episodes. Once fitted, it serves any ways and shots.

    Args:
        backbone: Turns samples into features. Without one, the samples are features.
        settings: `Settings.episodic()` if left out.
        layers: The names of the backbone's submodules whose pooled outputs join the feature.
            "auto" finds two of its last stages, and keeps those that help on validation.
        device: Where to compute; the backbone's device if left out.
        workers: Processes that load episodes.
        show_progress: Whether to draw progress bars in a terminal.
        **changes: Single fields of `settings`, such as `transductive=True`.

    Example, with three learn2learn Tasksets of different classes:

        train, validation, test = (FewShotTasks(t, shots=1) for t in tasksets)
        learner = FewShotLearner(backbone).fit(train, validation)
        print(learner.evaluate(test).accuracy)
    """

    _format = FEW_SHOT_LEARNER
    _of_head: EpisodicLearner | None = None  # of the backbone's output alone, if layers are read

    def fit(
        self,
        train: FewShotTasks,
        validation: FewShotTasks,
        *,
        backbone_lr: float = 0.0,
        steps: int | None = None,
        train_mode: bool = False,
        false_rejection: float | None = None,
        boost: bool = True,
    ) -> Self:
        """Measure the training classes, meta-train on them, and stop early on `validation`.

        The first 240 validation episodes also choose the metric, and calibrate the threshold for
        `false_rejection`. If that is left out, it is 0.05 for open-set episodes, and other episodes
        set no threshold. `boost=False` keeps the metric to plain whitening.

        `backbone_lr` above 0 first trains the backbone in place, for at most `steps` steps, which
        are 48 if left out. With `meta_steps`, it trains beside the ODEs instead. `train_mode` runs
        its batch normalisation and dropout as in training, which a new backbone needs.

        Under `torchrun`, the ranks share out the training classes and each step's episodes, and end
        with the same state. The backbone needs no `DistributedDataParallel`. `history` has the
        losses and the validation scores.
        """
        require(train, FewShotTasks, "train")
        require(validation, FewShotTasks, "validation")
        if false_rejection is None and validation.unknown:
            false_rejection = 0.05
        if false_rejection is not None:
            check_rate(false_rejection)
        refuse_shared_classes(train, validation, "training and validation")
        check_counts(1, steps=steps)
        if steps and (self.settings.meta_steps or not backbone_lr):
            raise ValueError(
                "steps is for a backbone_lr above 0, without meta_steps. Leave it out."
            )
        encoder, base = self._encoder, np.array(train.classes)
        settings, history = self._plan(backbone_lr, steps), None
        measure = partial(
            measure_base_classes,
            settings=self.settings,
            boost=boost,
            open_set=bool(validation.unknown),
        )
        read_validation = partial(validation_batches, encoder, validation)

        def encode(episode: Episode) -> Batch:
            kept = sent(~np.isin(base, episode.query_classes), encoder.device)
            return encoder.encode(episode)._replace(kept=kept)

        drawn = encoder.training_episodes(train, settings.meta_steps, settings.meta_batch)
        batches = (list(stack([encode(episode) for episode in step])) for step in drawn)
        with self._choosing_layers():
            if settings.meta_steps > self.settings.meta_steps:
                with self._training(settings, backbone_lr, train_mode) as training:
                    history = train_backbone(read_validation, batches, training)
                backbone_lr, train_mode = 0.0, False
            with self._training(self.settings, backbone_lr, train_mode) as training:
                features, rows, episodes = self._read_with_layers(train, validation)
                core, of_head = measure(features, rows, episodes), None
                if encoder.reader.layers and not self.settings.meta_steps:
                    last = partial(narrowed, encoder.reader.layers, ())
                    of_head = measure(last(features), rows, narrowed_batches(last, episodes))
                    follow_first_rank(of_head)
                readers = partial(encoder.classes, train), read_validation
                own = meta_train_episodic(core, episodes, *readers, batches, training)
        self._trained, self._of_head = core, of_head
        self.history, self._notes = history or own, {}
        if false_rejection is not None:
            self.calibrate(validation, false_rejection)
        return self

    def calibrate(self, validation: FewShotTasks, false_rejection: float = 0.05) -> Self:
        """Fit the unknown score, and a threshold that rejects that share of known queries.

        The threshold follows the support's ways and shots, whatever those of `validation` are.
        The score is better with `OpenSetTasks`, whose unknown queries show how to weigh its parts.
        """
        require(validation, FewShotTasks, "validation")
        check_rate(false_rejection)
        with self._training(self.settings):
            episodes = validation_batches(self._encoder, validation)
            self._core.calibrate_rejection(episodes, false_rejection)
            if of_head := self._cores().get("of_head"):
                last = partial(narrowed, self._encoder.reader.layers, ())
                of_head.calibrate_rejection(narrowed_batches(last, episodes), false_rejection)
                follow_first_rank(of_head)
            features, rows = self._encoder.classes(validation, most=SAMPLES)
            self._core.calibrate_shapes(features, rows, false_rejection)
            follow_first_rank(self._core)
        shape = [validation.ways, validation.shots]
        # No support has the shape [0, 0], so after episodes of varying shapes the model serves all.
        self._notes["calibrated_for"] = shape if all(isinstance(n, int) for n in shape) else [0, 0]
        return self

    def evaluate(self, tasks: FewShotTasks) -> Evaluation:
        """Score every episode of `tasks`."""
        require(tasks, FewShotTasks, "tasks")
        threshold = cache(self._threshold)

        def thresholds(batch: Batch) -> Tensor:
            shots = self._core.shots(batch.support, batch.mask).tolist()
            return torch.tensor([threshold(*own) for own in shots], device="cpu")

        with seeded(self.settings.seed, self._encoder.device):
            return evaluate(self._core, self._encoder, tasks, thresholds)

    @torch.no_grad()
    def predict(self, support: Any, labels: Any, query: Any) -> Prediction:
        """Classify `query` samples, given `support` samples and their labels, of any kind."""
        core = self._core
        classes, padded, mask = by_class(self._encoder(support), labels)
        threshold = self._threshold(*core.shots(padded, mask).tolist())
        with repeatable(core.settings, padded.device):
            logits, unknown = core.score(core.fit(padded, mask), self._encoder(query))
        best = classes[logits.argmax(-1).cpu().numpy()]
        return Prediction(best, classes, logits, unknown, unknown > threshold)

    def head(self) -> HDFAHead:
        """A copy of what was learned, without the backbone, as a head for your own loop.

        It takes the backbone's output, without any earlier layers. It averages maps and tokens as
        the learner does, but knows of no padding.
        """
        cores, head = self._cores(), HDFAHead()
        if self.layers and "of_head" not in cores:
            raise ValueError(
                "This learner was meta-trained on earlier layers, which a head cannot read. Fit "
                "one with layers=[], and take its head."
            )
        head.core, head.settings = frozen(cores.get("of_head", self._core)), self.settings
        return head

    def _read_with_layers(
        self, train: FewShotTasks, validation: FewShotTasks
    ) -> tuple[Tensor, Tensor, list[Batch]]:
        """Choose the layers, and give the base features, their class rows and the validation."""
        encoder, automatic = self._encoder, self._wanted == "auto"
        # Meta-training is too slow to be done for the head too.
        wanted = () if automatic and self.settings.meta_steps else self._wanted
        found = encoder.find_layers(train, wanted)
        (features, rows), episodes = (
            encoder.classes(train),
            validation_batches(self._encoder, validation),
        )
        if not (automatic and found):
            return features, rows, episodes
        encoder.reader.layers = best_layers(
            found, partial(few_shot_merit, features, rows, episodes)
        )
        narrow = partial(narrowed, found, encoder.reader.layers)
        return narrow(features), rows, narrowed_batches(narrow, episodes)

    def _cores(self) -> dict[str, EpisodicLearner]:
        of_head = {"of_head": self._of_head.to(self._encoder.device)} if self._of_head else {}
        return super()._cores() | of_head

    def _restore(self, tensors: Tensors) -> None:
        super()._restore(tensors)
        if state := under("of_head.", tensors):
            self._of_head = self._built_from(state)

    def _build(self, dim: int) -> EpisodicLearner:
        return EpisodicLearner(dim, self.settings)

    def _threshold(self, *shots: float) -> float:
        """For a support whose classes have these `shots`."""
        rejector, calibrated = self._core.rejector, self._notes.get("calibrated_for")
        if calibrated and list(shots) != [calibrated[1]] * calibrated[0]:
            if len(rejector.thresholds.levels):
                return rejector.thresholds.threshold(torch.tensor(shots, device="cpu"))
            warnings.warn(
                f"Rejection was calibrated for {calibrated[0]} ways and {calibrated[1]} shots by "
                "an earlier release, so its rate does not hold for this support. Call calibrate.",
                stacklevel=3,
            )
        return float(rejector.threshold)


@torch.no_grad()
def validation_batches(encoder: Encoder, tasks: FewShotTasks) -> list[Batch]:
    count = min(len(tasks), VALIDATION_EPISODES)
    return within(encoder.batches(tasks, count, "Reading validation episodes"), _VALIDATION_NUMBERS)


def refuse_shared_classes(first: FewShotTasks, second: FewShotTasks, names: str) -> None:
    """Where an id means one class in both. Separate data sets each number theirs from 0."""
    roots = [root_dataset(tasks._sampler.dataset) for tasks in (first, second)]
    sources = [_whole(getattr(root, "dataset", root)) for root in roots]
    if sources[0] is sources[1] or isinstance(first.classes[0], str):
        refuse_overlap(first.classes, second.classes, names)


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if type(dataset) is Subset else dataset

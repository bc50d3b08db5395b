"""Meta-training and evaluation on few-shot and open-set tasks."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins._support.formats import FEW_SHOT_LEARNER
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.learn2learn._encoder import stack
from hdfa_plugins.learn2learn._episodes import Episode
from hdfa_plugins.learn2learn._evaluation import Evaluation, evaluate
from hdfa_plugins.learn2learn._head import HDFAHead, by_class, frozen
from hdfa_plugins.learn2learn._learner import Learner, refuse_overlap, require
from hdfa_plugins.learn2learn._tasks import FewShotTasks, OpenSetTasks, root_dataset
from hdfa_plugins.tasks.episodic.fitting import fit_episodic
from hdfa_plugins.tasks.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.tasks.episodic.rejection import check_rate

VALIDATION_EPISODES = 240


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
        device: Where to compute; the backbone's device if left out.
        workers: Processes that load episodes.
        show_progress: Whether to draw progress bars in a terminal.

    Example, with three learn2learn Tasksets of different classes:

        train, validation, test = (FewShotTasks(t, shots=1) for t in tasksets)
        learner = FewShotLearner(backbone).fit(train, validation)
        print(learner.evaluate(test).accuracy)
    """

    _format = FEW_SHOT_LEARNER

    def fit(
        self,
        train: FewShotTasks,
        validation: FewShotTasks,
        *,
        backbone_lr: float = 0.0,
        false_rejection: float = 0.05,
        boost: bool = True,
    ) -> Self:
        """Measure the training classes, meta-train on them, and stop early on `validation`.

        The first 240 validation episodes also choose the metric, and if they are open-set they
        calibrate the threshold for `false_rejection`. `backbone_lr` above 0 fine-tunes the
        backbone in place. `boost=False` keeps the metric to plain whitening.
        """
        require(train, FewShotTasks, "train")
        require(validation, FewShotTasks, "validation")
        check_rate(false_rejection)
        if _share_ids(train, validation):
            refuse_overlap(train.classes, validation.classes, "training and validation")
        encoder, settings, base = self._encoder, self._plan(backbone_lr), np.array(train.classes)

        def encode(episode: Episode) -> Batch:
            kept = torch.tensor(~np.isin(base, episode.query_classes), device=encoder.device)
            return encoder.encode(episode)._replace(kept=kept)

        steps = encoder.training_episodes(train, settings.meta_steps, settings.meta_batch)
        with self._training(backbone_lr) as training:
            self._trained, self.history = fit_episodic(
                lambda: encoder.classes(train),
                lambda: self._validation_batches(validation),
                (list(stack([encode(episode) for episode in step])) for step in steps),
                training,
                boost=boost,
                open_set=validation.unknown > 0,
            )
        self._notes = {}
        if isinstance(validation, OpenSetTasks):
            self.calibrate(validation, false_rejection)
        return self

    def calibrate(self, validation: OpenSetTasks, false_rejection: float = 0.05) -> Self:
        """Fit the unknown score, and a threshold that rejects that share of known queries.

        Both hold for the ways and shots of `validation`, so calibrate again when those change.
        """
        require(validation, OpenSetTasks, "validation")
        check_rate(false_rejection)
        with self._training(0.0):
            self._core.calibrate_rejection(self._validation_batches(validation), false_rejection)
            follow_first_rank(self._core)
        self._notes["calibrated_for"] = [validation.ways, validation.shots]
        return self

    def evaluate(self, tasks: FewShotTasks) -> Evaluation:
        """Score every episode of `tasks`."""
        require(tasks, FewShotTasks, "tasks")
        if tasks.unknown:
            self._check_calibration(tasks.ways, tasks.shots)
        with seeded(self.settings.seed, self._encoder.device):
            return evaluate(self._core, self._encoder, tasks, float(self._core.rejector.threshold))

    @torch.no_grad()
    def predict(self, support: Any, labels: Any, query: Any) -> Prediction:
        """Classify `query` samples, given `support` samples and their labels, of any kind."""
        core = self._core
        classes, padded, mask = by_class(self._encoder(support), labels)
        self._check_calibration(*mask.shape)
        with core.estimator.repeatable(padded.device):
            logits, unknown = core.score(core.fit(padded, mask), self._encoder(query))
        best = classes[logits.argmax(-1).cpu().numpy()]
        return Prediction(best, classes, logits, unknown, unknown > core.rejector.threshold)

    def head(self) -> HDFAHead:
        """A copy of what was learned, without the backbone, as a head for your own loop."""
        head = HDFAHead()
        head.core = frozen(self._core)
        return head

    def _build(self, dim: int) -> EpisodicLearner:
        return EpisodicLearner(dim, self.settings)

    @torch.no_grad()
    def _validation_batches(self, tasks: FewShotTasks) -> list[Batch]:
        count = min(len(tasks), VALIDATION_EPISODES)
        return list(self._encoder.batches(tasks, count, "Reading validation episodes"))

    def _check_calibration(self, ways: int, shots: int) -> None:
        calibrated = self._notes.get("calibrated_for", [ways, shots])
        if calibrated != [ways, shots]:
            warnings.warn(
                f"Rejection was calibrated for {calibrated[0]} ways and {calibrated[1]} shots, so "
                f"its rate does not hold for {ways} and {shots}. Call calibrate on such tasks.",
                stacklevel=3,
            )


def _share_ids(first: FewShotTasks, second: FewShotTasks) -> bool:
    """Whether an id means one class in both. Separate data sets each number theirs from 0."""
    roots = [root_dataset(tasks._sampler.dataset) for tasks in (first, second)]
    sources = [getattr(root, "dataset", root) for root in roots]
    return sources[0] is sources[1] or isinstance(first.classes[0], str)

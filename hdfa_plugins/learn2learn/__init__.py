"""HDFA for few-shot, open-set and zero-shot learning, on learn2learn's Tasksets."""

from hdfa_plugins.learn2learn._episodes import Episode, ZeroShotEpisode
from hdfa_plugins.learn2learn._evaluation import Evaluation, ZeroShotEvaluation
from hdfa_plugins.learn2learn._few_shot import FewShotLearner, Prediction
from hdfa_plugins.learn2learn._head import HDFAHead
from hdfa_plugins.learn2learn._tasks import FewShotTasks, OpenSetTasks, ZeroShotTasks
from hdfa_plugins.learn2learn._zero_shot import ZeroShotLearner

__all__ = [
    "Episode",
    "Evaluation",
    "FewShotLearner",
    "FewShotTasks",
    "HDFAHead",
    "OpenSetTasks",
    "Prediction",
    "ZeroShotEpisode",
    "ZeroShotEvaluation",
    "ZeroShotLearner",
    "ZeroShotTasks",
]

"""Every kind of safetensors file that the package writes, with its chain of migrations."""

from hdfa_plugins._migrations import tensors as m
from hdfa_plugins._support.storage import Format

CLASSIFIER = Format("HDFA classifier", (m.classifier_1_to_2, m.classifier_2_to_3))
_LEARNER = m.learner_1_to_2, m.learner_2_to_3, m.learner_3_to_4
FEW_SHOT_LEARNER = Format("few-shot learner", _LEARNER)
ZERO_SHOT_LEARNER = Format("zero-shot learner", _LEARNER)
META_CHECKPOINT = Format(
    "meta-training checkpoint", (m.meta_checkpoint_1_to_2, m.meta_checkpoint_2_to_3)
)
TRAINING_CHECKPOINT = Format("training checkpoint", (m.training_checkpoint_1_to_2,))
PREDICTOR = Format("plugin predictor", (m.predictor_1_to_2,))

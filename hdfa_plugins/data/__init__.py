"""Readers of the files that the commands take. Private: docs/data.md has the formats."""

from hdfa_plugins.data.attributes import read_attributes
from hdfa_plugins.data.features import FeatureSet, read_features, write_features
from hdfa_plugins.data.splits import ClassSplit, random_split, read_split, train_test_mask
from hdfa_plugins.data.zero_shot import ZeroShotSet, read_xlsa17, zero_shot_set

__all__ = [
    "ClassSplit",
    "FeatureSet",
    "ZeroShotSet",
    "random_split",
    "read_attributes",
    "read_features",
    "read_split",
    "read_xlsa17",
    "train_test_mask",
    "write_features",
    "zero_shot_set",
]

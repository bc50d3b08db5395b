"""Readers of the files that the commands take. Private: docs/data.md has the formats."""

from hdfa_plugins.data.attributes import read_attributes
from hdfa_plugins.data.features import FeatureSet, read_features, write_features
from hdfa_plugins.data.folders import list_images, read_images
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.known import KNOWN, load_known
from hdfa_plugins.data.sources import open_data
from hdfa_plugins.data.splits import ClassSplit, random_split, read_split, train_test_mask
from hdfa_plugins.data.zero_shot import ZeroShotSet, read_xlsa17, zero_shot_set

__all__ = [
    "KNOWN",
    "ClassSplit",
    "FeatureSet",
    "ImageSet",
    "ZeroShotSet",
    "list_images",
    "load_known",
    "open_data",
    "random_split",
    "read_attributes",
    "read_features",
    "read_images",
    "read_split",
    "read_xlsa17",
    "train_test_mask",
    "write_features",
    "zero_shot_set",
]

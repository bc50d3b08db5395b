"""Readers of the files that the commands take. Private: each module states its format."""
# ruff: noqa: F401

from hdfa_plugins.data.attributes import read_attributes
from hdfa_plugins.data.features import FeatureSet, read_features, write_features
from hdfa_plugins.data.folders import list_images, read_images
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.known import KNOWN, load_known
from hdfa_plugins.data.sources import open_data
from hdfa_plugins.data.splits import ClassSplit, read_class_order, read_split
from hdfa_plugins.data.zero_shot import ZeroShotSet, read_xlsa17

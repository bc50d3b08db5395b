"""What the plugin has learned, as one module that predicts from a network's inputs."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import StoredModule, takes_as_keywords
from hdfa_plugins._support.storage import PREDICTOR
from hdfa_plugins._support.structures import under
from hdfa_plugins.continual.backbone import features_of, head_of
from hdfa_plugins.continual.ensemble import Ensemble, together
from hdfa_plugins.continual.growth import changed_attributes, restore_attributes, shrunk
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.unknown import Detector, scored, scorer_of
from hdfa_plugins.layers.reading import Layer, as_tensor, from_tensor


class Predictor(nn.Module):
    """Inputs to HDFA's logits: the network's features, scored by the hyperbolic classifier.

    `HDFAPlugin.predictor()` makes one. Its methods take what the network takes, and a single
    mapping may also stand for keywords.

    One that is built directly is empty, and awaits `load_state_dict`.

    Args:
        network: Of the architecture that was trained. It is copied.
        head: The name of the layer that takes the features.

    Example:
        >>> Predictor(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3)), "1").heads
        ('1',)
    """

    def __init__(self, network: nn.Module, head: str | Sequence[str]) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"The network must be an instance of nn.Module, not {network!r}.")
        self.network = copy.deepcopy(network)
        self.heads = (head,) if isinstance(head, str) else tuple(head)
        try:
            head_of(network, self.heads[0])
        except AttributeError as error:
            raise ValueError(
                f"The network has no head {self.heads[0]!r}. Give the one that was trained."
            ) from error
        like = next((p for p in network.parameters() if p.is_floating_point()), torch.zeros(()))
        place = like.device, torch.promote_types(like.dtype, torch.float32)
        self.classifier, self.detector = HyperbolicClassifier(1).to(*place), Detector(1).to(*place)
        self.first: nn.Module | None = None
        self.anchor: HyperbolicClassifier | None = None  # which reads the first network
        self.share: Any
        self.register_buffer("share", None)  # the anchor's, of the answer
        self.temperature: Tensor | None
        self.register_buffer("temperature", None)  # of the joint answer, unless it is 1
        self._width = 0  # of the logits
        self._layers: tuple[Layer, ...] = ()  # which are read beside the head's input
        self.register_buffer("stored_layers", None)  # the same, for the state dict
        self.register_load_state_dict_pre_hook(_take_structure)
        self.eval()

    @classmethod
    def _of(
        cls, heads: Sequence[str], layers: tuple[Layer, ...], network: nn.Module, known: Ensemble
    ) -> "Predictor":
        (model, anchor), new = known, cls(nn.Identity(), "")
        new.network, new.classifier = copy.deepcopy((network, model.classifier))
        new.heads, new._width = tuple(heads), _width(model.classifier.classes)
        new._set_layers(layers)
        if anchor is not None:
            new.first, new.anchor = copy.deepcopy((anchor.network, anchor.model.classifier))
            new.share = new.classifier.geometry.new_tensor(anchor.share)
            new.temperature = (
                new.share.new_tensor(anchor.temperature) if anchor.without_exemplars else None
            )
        # The first network's statistics are exact, so its threshold does not go stale.
        reader, new.detector = known.models[-1], Detector(model.classifier.in_features)
        if len(reader.classifier.fit.rows):
            new.detector = Detector.of(reader, scorer := scorer_of(reader), scored(scorer))
        new.detector.to(new.classifier.geometry)
        return new.eval()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the network's weights."""
        changed = {} if self.first is None else changed_attributes(self.first, self.network)
        metadata = {"heads": self.heads, "readout": self.classifier.readout, "first": changed}
        PREDICTOR.write(path, self.state_dict(), metadata)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], network: nn.Module, first: nn.Module | None = None
    ) -> "Predictor":
        """Read a saved one into a copy of `network`, whose head may have any number of classes.

        A network that grew in training needs its final architecture. The first network is rebuilt
        from that by taking the added parts away. Where parts were replaced, give it as `first`.
        """
        with PREDICTOR.read(path) as (tensors, metadata):
            heads, readout, attributes = (metadata[key] for key in ("heads", "readout", "first"))
        loaded = cls(network, heads)
        loaded.classifier.readout, loaded.first = readout, copy.deepcopy(first)
        try:
            loaded.load_state_dict(tensors)
        except (RuntimeError, AttributeError) as error:
            raise ValueError(
                f"{path} was saved with another network. Give the architecture that training ended "
                f"with. If it began with other layers, give that one as first=. {error}"
            ) from error
        if loaded.first is not None:
            restore_attributes(loaded.first, attributes)
        return loaded.eval()

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        features = self._features(self._networks, x, args, kwargs)
        own = self.classifier.scores(features, width=self._width)
        if self.anchor is None:
            return own
        features = self._features([self.first], x, args, kwargs)
        first = self.anchor.scores(features, width=self._width)
        return together(own, first, self.share, 1 if self.temperature is None else self.temperature)

    def unknown_score(self, x: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        """(N,): higher for an input of no known class."""
        reader, networks = self.classifier, self._networks
        if self.anchor is not None:
            reader, networks = self.anchor, [self.first]
        parts = reader.chunks(self._features(networks, x, args, kwargs))
        return torch.cat([self.detector(reader, part) for part in parts])

    @torch.no_grad()
    def is_unknown(self, x: Any = None, false_rejection: float = 0.05, **kwargs: Any) -> Tensor:
        """(N,) booleans, True for about the share `false_rejection` of known classes' inputs."""
        threshold = self.detector.threshold(self.anchor or self.classifier, false_rejection)
        return self.unknown_score(x, **kwargs) > threshold

    def _set_layers(self, layers: tuple[Layer, ...]) -> None:
        device = self.classifier.geometry.device
        self._layers, self.stored_layers = layers, as_tensor(layers).to(device) if layers else None

    @property
    def _networks(self) -> list[Any]:
        """Those that `classifier` reads. A stored one without an anchor may read both at once."""
        both = self.first is not None and self.anchor is None
        return [self.first, self.network] if both else [self.network]

    def _features(
        self, networks: Sequence[Any], x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        if isinstance(x, Mapping) and takes_as_keywords(self.network, x):
            x, kwargs = None, {**x, **kwargs}
        args = args if x is None else (x, *args)
        runs = ((network, partial(network, *args, **kwargs)) for network in networks)
        parts = [features_of(n, self.heads, run, self._layers).joined for n, run in runs]
        return torch.cat(parts, -1)


def _width(classes: Tensor) -> int:
    return int(classes.max()) + 1 if len(classes) else 0


def _take_structure(module: Predictor, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A state dict may come from before or after the network moved."""
    earlier, given = under(f"{prefix}first.", state), module.first
    fits = given is not None and given.state_dict().keys() >= {
        k for k in earlier if not _in_head(module, k)
    }
    source = given if given is not None and fits else module.network
    module.first = shrunk(source, earlier, module.heads) if earlier else None
    for name in ("network", "first") if earlier else ("network",):
        _keep_own_head(module, getattr(module, name), state, f"{prefix}{name}.")
    if f"{prefix}classifier.classes" in state:
        module._width = _width(state[f"{prefix}classifier.classes"])
    layers = state.get(f"{prefix}stored_layers")
    module._set_layers(() if layers is None else from_tensor(layers))
    old, weight = module.classifier, state.get(f"{prefix}classifier.weight")
    if weight is not None and (dim := weight.shape[1]) != old.in_features:
        module.classifier = HyperbolicClassifier(dim, readout=old.readout).to(old.geometry)
        module.detector = Detector(dim).to(old.geometry)
        module.classifier.train(old.training)
    if f"{prefix}share" not in state:
        module.anchor = module.share = None
    elif module.anchor is None:
        module.anchor = copy.deepcopy(module.classifier)
        module.share = module.classifier.geometry.new_zeros(())
    tempered = f"{prefix}temperature" in state
    module.temperature = module.classifier.geometry.new_ones(()) if tempered else None


def _in_head(module: Predictor, key: str) -> bool:
    return any(f"{key}.".startswith(f"{head}.") or not head for head in module.heads)


def _keep_own_head(
    module: Predictor, network: nn.Module, state: dict[str, Tensor], prefix: str
) -> None:
    """The network runs only as far as its head, so a stored head of another size is not needed."""
    if any(isinstance(head_of(network, head), StoredModule) for head in module.heads):
        return
    own, stored = network.state_dict(), under(prefix, state)
    for key in (key for key in own | stored if _in_head(module, key)):
        if key not in own:
            del state[prefix + key]
        elif key not in stored or stored[key].shape != own[key].shape:
            state[prefix + key] = own[key]

"""Finding a network's stages, and how it pools them, by running it and disturbing it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import some
from hdfa_plugins._support.structures import Keys, leaves, with_leaves
from hdfa_plugins.layers.reading import (
    Layer,
    Mask,
    Pooling,
    SecondMean,
    arguments,
    by_position,
    chosen_positions,
    first_tensor,
)

Wanted = Literal["auto"] | Sequence[str]

TRIAL_SAMPLES = 6  # that are enough to find the layers by
_LAYERS = 2  # beside the last
_DEPTHS = 6  # In a deep stack of like blocks, the layers lie this share of it apart.
# The layers together get what the last feature leaves of the first width, and at least the second.
_TOTAL_WIDTH = 1536
_LEAST_WIDTH = 512
_SMALLEST_WITH_CENTRE = 4  # positions, of a map's height and width


def checked_layers(layers: Any) -> Wanted:
    if isinstance(layers, str) and layers == "auto":
        return "auto"
    if not isinstance(layers, list | tuple) or not all(isinstance(name, str) for name in layers):
        raise ValueError(f'layers must be "auto" or a list of submodule names, not {layers!r}.')
    return tuple(dict.fromkeys(layers))


@dataclass(eq=False)
class _Call:
    """One call of a submodule. One that the pass left before its end has no `shape`."""

    name: str
    module: nn.Module
    outer: "_Call | None"
    integers: dict[Keys, Tensor]  # among its arguments, which may show the padding
    inner: list["_Call"] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # of its output
    passes_on: bool = False  # whether that is the output of its last inner call
    weights: list[Tensor] = field(default_factory=list)  # its own, or the latest that have acted

    @property
    def has_matrix(self) -> bool:
        return any(p.ndim > 1 for p in self.module.parameters())

    @property
    def channels_first(self) -> bool:
        """By which end of the output is as wide as some weight, or else by their kind."""
        widths = {len(p) for p in self.weights if p.ndim}
        first, last = self.shape[1] in widths, self.shape[-1] in widths
        return first if first != last else any(p.ndim > 2 for p in self.weights)

    @property
    def positions(self) -> tuple[int, ...]:
        return self.shape[2:] if self.channels_first else self.shape[1:-1]

    @property
    def is_map(self) -> bool:
        return len(self.shape) > 3 or (len(self.shape) == 3 and self.channels_first)


def find_layers(network: nn.Module, run: Callable[[], Tensor], wanted: Wanted) -> tuple[Layer, ...]:
    """The `wanted` layers, or two of the last stages.

    `run` takes a few different samples through the network, always alike and without gradients,
    and gives their (N, d) features. Where samples may be padded, some of these should be.
    """
    if not wanted:
        return ()
    trial = _Trial(network, run)
    if wanted == "auto":
        stages = trial.stages()
        step = max(1, round(max(Counter(type(c.module) for c in stages).values() or [0]) / _DEPTHS))
        deepest_first = filter(trial.reaches_features, reversed(stages))
        calls = list(islice(deepest_first, step, step * _LAYERS + 1, step))[::-1]
        names = [trial.outermost(call).name for call in calls]
        most = max(_TOTAL_WIDTH - trial.features.shape[1], _LEAST_WIDTH) / max(1, len(calls))
    else:
        names, calls, most = list(wanted), list(map(trial.named, wanted)), math.inf
    return tuple(map(partial(trial.layer, most), names, calls))


class _Trial:
    """One recorded forward pass, and further ones that test what its features depend on."""

    def __init__(self, network: nn.Module, run: Callable[[], Tensor]) -> None:
        self._run, self._calls = run, list[_Call]()
        self._modules = dict(network.named_modules())
        self._root = _Call("", network, None, {})
        self.features = self._record().float()
        self._times = Counter(call.name for call in self._calls)
        self._poolings: dict[tuple[int, ...], tuple[Pooling, Mask | None]] = {}

    def stages(self) -> list[_Call]:
        """The calls that end a stage, in order.

        A stage is a layer with weights, with the activations that follow it, or a whole block.
        Maps of one size make one stage together.
        """
        kinds, ends = Counter(map(type, self._modules.values())), list[_Call]()
        for call in filter(self._is_readable, _blocks(self._root, kinds)):
            last = ends[-1] if ends else None
            if last and call.has_matrix:
                goes_on = call.is_map and last.is_map and call.positions == last.positions
            else:
                goes_on = last is not None and call.shape == last.shape
            ends[len(ends) - goes_on :] = [call] if goes_on or call.has_matrix else []
        return ends

    def named(self, name: str) -> _Call:
        call = next((call for call in self._calls if call.name == name), None)
        if call is None or not (self._is_readable(call) and self.reaches_features(call)):
            others = [self.outermost(stage).name for stage in self.stages()[::-1]]
            cause = "gives no tensor with a row for each sample that leads to the features"
            cause = cause if self._times[name] == 1 else f"runs {self._times[name]} times, not once"
            cause = cause if name in self._modules else "does not exist"
            raise ValueError(
                f"The submodule {name!r} of layers= {cause}. The last stages are {some(others)}."
            )
        return call

    def outermost(self, call: _Call) -> _Call:
        """The largest submodule whose output this call gives, such as `layer3` for `layer3.1`."""
        outer = call.outer
        lifts = outer and outer.name and outer.passes_on and outer.inner[-1] is call
        return self.outermost(outer) if outer and lifts and self._is_readable(outer) else call

    def reaches_features(self, call: _Call) -> bool:
        """Whether the first row of its output acts on the first sample's features, and no other."""
        first_row = torch.arange(len(self.features), device=self.features.device) == 0
        return torch.equal(self._changed(call, first_row[:, None]), first_row)

    def layer(self, most_width: float, name: str, call: _Call) -> Layer:
        channels = call.shape[1 if call.channels_first else -1]
        pooling, mask = self._pooling(call) if len(call.shape) == 3 else ("mean", None)
        second: SecondMean | None = None
        if len(call.shape) == 4 and min(call.positions) >= _SMALLEST_WITH_CENTRE:
            second = "centre"
        elif pooling == "first" and mask is None and self._reads_images:
            second = "patches"
        means = 2 if second else 1
        group = max(1, math.ceil(means * channels / most_width))
        # A network whose features are never negative may apply its ReLUs as plain functions.
        are_tokens = len(call.shape) == 3 and not call.is_map
        rectified = not are_tokens and bool(self.features.min() >= 0)
        width = means * (channels // group)
        return Layer(name, call.channels_first, width, group, rectified, pooling, mask, second)

    @property
    def _reads_images(self) -> bool:
        """Whether a 2-D convolution runs, in which case the tokens are taken to be patches.

        Patches are never padding. Other sequences may be padded in ways that no argument shows.
        """
        return any(isinstance(call.module, nn.Conv2d) for call in self._calls)

    def _pooling(self, call: _Call) -> tuple[Pooling, Mask | None]:
        if call.positions not in self._poolings:
            self._poolings[call.positions] = self._find_pooling(call)
        return self._poolings[call.positions]

    def _find_pooling(self, call: _Call) -> tuple[Pooling, Mask | None]:
        """How the network pools its last tokens: the fewest that alone decide the features."""
        alike = (c for c in reversed(self.stages()) if len(c.shape) == 3)
        last = next(
            (c for c in alike if c.positions == call.positions and self.reaches_features(c)), call
        )
        tokens = self.features.new_zeros(len(self.features), *call.positions, 1)
        chosen = {
            (pooling, mask): chosen_positions(pooling, tokens, is_token)
            for (mask, is_token), pooling in product(self._masks(tokens), get_args(Pooling))
        }
        tried: list[Tensor] = []
        for candidate, positions in sorted(chosen.items(), key=lambda item: int(item[1].sum())):
            if not any(torch.equal(positions, earlier) for earlier in tried):
                tried.append(positions)
                if not self._changed(last, ~positions).any():
                    return candidate
        return "mean", None

    def _masks(self, tokens: Tensor) -> Iterator[tuple[Mask | None, Tensor | None]]:
        """Arguments that could mark the padding, and what each says of these samples.

        Of those that say the same, the first is taken. So masks by name come before no mask, since
        these samples may happen to have no padding.
        """
        found = [
            (Mask(call.name, keys, padding), given != padding)
            for call in self._calls
            for keys, given in call.integers.items()
            if given.shape == tokens.shape[:2] and self._times[call.name] == 1
            for padding in sorted({0, 1, *(int(given[:, k].long().mode()[0]) for k in (0, -1))})
            if (given != padding).any(1).all()
        ]
        yield from (pair for pair in found if "mask" in str(pair[0].keys[-1]))
        yield None, None
        yield from found

    def _changed(self, call: _Call, disturbed: Tensor) -> Tensor:
        """Whose features change when noise is added at (N, positions) of the call's output."""

        def add_noise(module: nn.Module, args: Any, output: Any) -> Any:
            keys, given = next(p for p in leaves(output).items() if isinstance(p[1], Tensor))
            x = first_tensor(given).clone(memory_format=torch.contiguous_format)
            view = by_position(x, call.channels_first)
            view += 3 * (1 + x.std()) * torch.randn_like(view) * disturbed[:, : view.shape[1], None]
            if given.is_nested:
                rows = [new[: len(old)] for new, old in zip(x, given.unbind(), strict=True)]
                x = torch.nested.as_nested_tensor(rows)
            return with_leaves(output, {keys: x})

        with call.module.register_forward_hook(add_noise):
            change = (self._run().float() - self.features).norm(dim=1)
        # Another memory layout, or half precision, rounds a little differently.
        return ~(change <= 1e-2 * self.features.std(0).norm())

    def _is_readable(self, call: _Call) -> bool:
        by_sample = len(call.shape) > 1 and call.shape[0] == len(self.features)
        return by_sample and self._times[call.name] == 1

    def _record(self) -> Tensor:
        current, latest_output, latest_weights = self._root, None, list[Tensor]()

        def start(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal current
            given = arguments(module, args, kwargs).items()
            integers = {keys: x for keys, x in given if _may_mark_padding(keys, x)}
            current.inner.append(call := _Call(name, module, current, integers))
            self._calls.append(current := call)

        def finish(module: nn.Module, args: Any, output: Any) -> None:
            nonlocal current, latest_output, latest_weights
            x = first_tensor(output)
            latest_weights = list(module.parameters()) if current.has_matrix else latest_weights
            current.shape = tuple(x.shape) if x is not None and x.is_floating_point() else ()
            current.passes_on, current.weights = x is latest_output, latest_weights
            current, latest_output = current.outer or self._root, x

        with ExitStack() as hooks:
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    register = module.register_forward_pre_hook
                    hooks.enter_context(register(partial(start, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(finish))
            return self._run()


def _blocks(call: _Call, kinds: Counter[type]) -> Iterator[_Call]:
    """The outermost calls inside this one that are single layers, or blocks of a repeated class."""
    for inner in call.inner:
        repeated = kinds[type(inner.module)] > 1 and not isinstance(inner.module, nn.Sequential)
        if inner.shape and inner.name and (repeated or not inner.inner):
            yield inner
        else:
            yield from _blocks(inner, kinds)


def _may_mark_padding(keys: Keys, given: Any) -> bool:
    if not isinstance(given, Tensor) or given.is_nested or given.ndim != 2:
        return False
    return not given.is_floating_point() or "mask" in str(keys[-1])

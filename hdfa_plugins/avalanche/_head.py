"""Finding the layer that makes the model's output, by running the model and disturbing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.models import DynamicModule, MultiTaskModule, TrainEvalModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins._support.structures import Keys, leaves, with_leaves
from hdfa_plugins._support.torch_internals import uncompiled
from hdfa_plugins.continual.backbone import FeatureHook
from hdfa_plugins.core.head import HyperbolicClassifier

_NAME_IT = 'name the submodule that takes the features, as in HDFAPlugin(head="classifier").'


class Head(NamedTuple):
    names: tuple[str, ...]  # two where training and evaluation use different heads
    logits: Keys  # where they are in the model's output


class _Call(NamedTuple):
    name: str
    given: Any
    made: Any
    inner: list["_Call"]  # of the layers with matrices inside it
    first: bool  # whether no such layer ran before it


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return model if inner is model else unwrap(inner)


def find_head(network: nn.Module, name: str | None, strategy: Any) -> Head:
    """`strategy` holds `network` and a batch of several different samples."""
    if any(isinstance(module, MultiTaskModule) for module in network.modules()):
        raise ValueError(
            "HDFAPlugin predicts among all classes seen, so it cannot serve a multi-head model. "
            "Use one head, such as nn.Linear or IncrementalClassifier."
        )
    if isinstance(network, TrainEvalModel) and name in (None, "train_classifier"):
        return Head(("train_classifier", "eval_classifier"), ())
    modules, weights = dict(network.named_modules()), dict(network.named_parameters())
    if name is not None and name not in modules | weights:
        layers = [key for key, module in modules.items() if _has_matrix(module)]
        raise ValueError(
            f"The model has no submodule {name!r}. Pass head= one of its own names, "
            f"such as {(layers or list(modules))[-3:]}."
        )

    def run() -> Any:
        with evaluating(network), seeded(0):
            return strategy.forward()

    calls, output = _record(modules, run)
    paths, outputs = _judged_outputs(output, strategy), leaves(output)
    makers = {path: _maker(modules, calls, run, path, outputs[path]) for path in paths}
    # An output that another's head is computed from is a feature.
    features = [call.given for call in makers.values() if call]
    paths = [p for p in paths if not any(outputs[p] is given for given in features)] or paths
    found = {call.name: path for path in paths if (call := makers[path])}
    called = {call.name for call in calls}
    if paths and (not found if name is None else name not in called):
        mine = [key for key in weights if name in (None, key, key.rpartition(".")[0])]
        # A layer that ran has used its own weight, and has not made the logits.
        ran = {key for key in called if not list(modules[key].children())}
        mine = [key for key in mine if key == name or key.rpartition(".")[0] not in ran]
        if weight := _bare_weight(network, mine, run, paths[0], outputs[paths[0]]):
            return Head((weight,), paths[0])
    if name is not None and paths:
        return Head((name,), found.get(name, paths[0]))
    if len(found) > 1:
        raise ValueError(f"The model has several heads, {list(found)}. Choose one: {_NAME_IT}")
    if not found:
        raise ValueError(
            f"HDFAPlugin found no head in {type(network).__name__}: no single layer turns "
            "(samples, dimensions) features into the whole (samples, classes) output. Flatten or "
            f"pool the features and end in one such layer, or {_NAME_IT}"
        )
    ((name, path),) = found.items()
    # A growing head replaces the layers inside it.
    parts = name.split(".")
    outer = (".".join(parts[:depth]) for depth in range(len(parts)))
    given = {call.name: call.given for call in calls}
    grows = (o for o in outer if isinstance(modules[o], DynamicModule))
    return Head((next((o for o in grows if given.get(o) is given[name]), name),), path)


def _record(modules: dict[str, nn.Module], run: Callable[[], Any]) -> tuple[list[_Call], Any]:
    """The calls of one forward pass, as they finish."""
    calls: list[_Call] = []
    layers: list[_Call] = []
    starts: list[int] = []

    def finish(name: str, module: nn.Module, args: Any, kwargs: Any, made: Any) -> None:
        start, given = starts.pop(), (*args, *kwargs.values(), None)[0]
        calls.append(_Call(name, given, made, layers[start:], not start))
        layers.extend(calls[-1:] if _has_matrix(module) and given is not None else ())

    def hooks() -> Iterator[RemovableHandle]:
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                yield module.register_forward_pre_hook(lambda *_: starts.append(len(layers)))
                yield module.register_forward_hook(partial(finish, name), with_kwargs=True)

    with _hooked(hooks()):
        return calls, run()


def _judged_outputs(output: Any, strategy: Any) -> list[Keys]:
    """The matrices in the output that may be logits: those so named, or those the loss reads."""
    matrices = {
        path: leaf
        for path, leaf in leaves(output).items()
        if isinstance(leaf, Tensor) and leaf.ndim == 2 and leaf.is_floating_point()
    }
    if len(matrices) < 2 or ("logits",) in matrices:
        return [("logits",)] if ("logits",) in matrices else list(matrices)
    marked = {path: leaf.detach().requires_grad_() for path, leaf in matrices.items()}
    strategy.mb_output = with_leaves(output, marked)
    with torch.enable_grad():
        loss = strategy.criterion()
    if not loss.requires_grad:
        return list(matrices)
    gradients = torch.autograd.grad(loss.sum(), list(marked.values()), allow_unused=True)
    return [path for path, gradient in zip(marked, gradients, strict=True) if gradient is not None]


def _maker(
    modules: dict[str, nn.Module],
    calls: list[_Call],
    run: Callable[[], Any],
    path: Keys,
    logits: Tensor,
) -> _Call | None:
    """The last layer whose columns are the logits', and whose input alone decides them."""

    def disturbed(hook: RemovableHandle) -> Tensor:
        with _hooked([hook]):
            return leaves(run())[path].float()

    def lower(column: int, module: nn.Module, args: Any, made: Tensor) -> Tensor:
        made = made.clone()
        made[:, column] -= 10 + 2 * made[:, column].abs()
        return made

    def follows(module: nn.Module, column: int) -> bool:
        """Whether this logit falls most when the module's does. A masked one does not move."""
        change = (disturbed(module.register_forward_hook(partial(lower, column))) - logits)[0]
        masked = column != columns[0] and not change.nan_to_num().any()
        falls = change[column] < 0 and change.argmin() == column
        return len(change) == 1 or masked or bool(falls)

    # One column could pass by chance, in a hidden layer that is as wide as the logits.
    columns = logits[0].argsort(descending=True)[:3].tolist()

    def roll(module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = (*args, *kwargs.values())[0]
        rolled = {p: x.roll(1, 0) for p, x in leaves((args, kwargs)).items() if x is given}
        return with_leaves((args, kwargs), rolled)

    for call in reversed(calls):
        module = modules[call.name]
        if _is_one_layer(module, call, logits):
            moved = disturbed(module.register_forward_pre_hook(roll, with_kwargs=True))
            error = (moved - logits.roll(1, 0)).abs().max()
            spread = (logits - logits[0]).abs().max()
            if error <= 0.05 * spread + 1e-6 and all(follows(module, k) for k in columns):
                return call
    return None


def _bare_weight(
    network: nn.Module, names: list[str], run: Callable[[], Any], path: Keys, logits: Tensor
) -> str | None:
    """The weight that alone makes the logits, where the network takes the product itself."""
    for name in reversed(names):
        weight = network.get_parameter(name)
        if weight.ndim != 2 or logits.shape[1] not in weight.shape:
            continue
        hook, saved = FeatureHook(network, [name]), weight.data
        try:
            weight.data = torch.zeros_like(saved)
            with torch.no_grad():
                without = leaves(run())[path].float().nan_to_num(0, 0, 0)
                features = hook.close()
        finally:
            weight.data = saved
            hook.close()
        spread = (logits - logits[0]).abs().max()
        if features is not None and (without - without[0]).abs().max() <= 1e-3 * spread + 1e-6:
            return name
    return None


def _is_one_layer(module: nn.Module, call: _Call, logits: Tensor) -> bool:
    given, made = call.given, call.made
    if not (isinstance(given, Tensor) and isinstance(made, Tensor) and given.is_floating_point()):
        return False
    if made.shape[:2] != logits.shape or given.ndim != (4 if isinstance(module, nn.Conv2d) else 2):
        return False
    if isinstance(module, HyperbolicClassifier):
        return True
    if not call.inner:  # It may use a child's weight without calling it.
        return isinstance(module, DynamicModule) or any(p.ndim > 1 for p in module.parameters())
    # Parts that each make some columns, or a head that projects before its own matrix.
    parts = len(call.inner) > 1 and all(inner.given is given for inner in call.inner)
    return parts or (_has_matrix(module) and not call.first)


def _has_matrix(module: nn.Module) -> bool:
    return any(p.ndim > 1 for p in module.parameters(recurse=False))


@contextmanager
def _hooked(hooks: Iterable[RemovableHandle]) -> Iterator[None]:
    handles = list(hooks)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()

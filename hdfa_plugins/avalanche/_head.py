"""Finding the layer of the user's model whose input is the feature."""

from functools import partial
from typing import Any

from avalanche.models import IncrementalClassifier, MultiTaskModule, TrainEvalModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins._support.modules import evaluating
from hdfa_plugins._support.torch_internals import uncompiled
from hdfa_plugins.method.classifier import HyperbolicClassifier

_HEAD_TYPES = (nn.Linear, IncrementalClassifier, HyperbolicClassifier)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and DistributedDataParallel."""
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return model if inner is model else unwrap(inner)


def find_heads(network: nn.Module, name: str | None, sample: Tensor) -> tuple[str, ...]:
    """The head's name; two names where training and evaluation use different heads."""
    if any(isinstance(module, MultiTaskModule) for module in network.modules()):
        raise ValueError(
            "HDFAPlugin predicts among all classes seen, so it cannot serve a multi-head model. "
            "Use one head, such as nn.Linear or IncrementalClassifier."
        )
    modules = dict(network.named_modules())
    if isinstance(network, TrainEvalModel) and name in (None, "train_classifier"):
        return "train_classifier", "eval_classifier"
    candidates = [key for key, module in modules.items() if isinstance(module, _HEAD_TYPES)]
    if name is not None:
        if name not in modules:
            raise ValueError(
                f"The model has no submodule {name!r}. Pass head= one of its own names, "
                f"such as {candidates[-3:] or list(modules)[-3:]}."
            )
        return (name,)
    last = _last_to_finish(network, candidates, sample)
    if last is None:
        raise ValueError(
            f"HDFAPlugin found no head in {type(network).__name__}: it runs no nn.Linear, "
            "IncrementalClassifier or HyperbolicClassifier. Add one as the last layer, or name "
            'the submodule that takes the features, as in HDFAPlugin(head="classifier").'
        )
    return (last,)


def _last_to_finish(network: nn.Module, names: list[str], sample: Tensor) -> str | None:
    """Layers need not be declared in the order they run, so run the model and see."""
    finished: list[str] = []

    def record(name: str, *_: Any) -> None:
        finished.append(name)

    hooks = [network.get_submodule(n).register_forward_hook(partial(record, n)) for n in names]
    try:
        with evaluating(network):
            network(sample)
    finally:
        for hook in hooks:
            hook.remove()
    return finished[-1] if finished else None


def outside_heads(network: nn.Module, heads: tuple[str, ...]) -> list[nn.Module]:
    inside = {module for head in heads for module in network.get_submodule(head).modules()}
    return [module for module in network.modules() if module not in inside]


def features_can_move(network: nn.Module, heads: tuple[str, ...]) -> bool:
    """Whether training may change the features: by parameters, or by batch-norm statistics."""
    return any(
        getattr(module, "track_running_stats", False)
        or any(p.requires_grad for p in module.parameters(recurse=False))
        for module in outside_heads(network, heads)
    )

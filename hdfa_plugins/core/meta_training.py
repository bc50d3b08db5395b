"""The outer loop: gradient steps through the inner steps, stopped early on held-out classes.

This is the paper's Algorithm 1, a bi-level optimisation as in MAML (Finn et al., 2017).
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.storage import META_CHECKPOINT
from hdfa_plugins._support.structures import under
from hdfa_plugins.core.settings import Settings

UNKNOWN = -1  # The label of a query that is of no known class.
_CHECKS = 12  # validations in a run
_PATIENCE = 4  # validations without a gain, after which the run stops
# The hyperparameters' logarithms can move by this much in a run. They must be able to change
# severalfold, where the ODEs' weights must not.
_HYPERPARAMETER_TRAVEL = 2.0
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


@dataclass
class History:
    """The outer loss of each step, and the validation score at each check, step 0 included."""

    losses: list[float] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)

    @property
    def best_step(self) -> int:
        return max(self.scores, key=self.scores.__getitem__) if self.scores else len(self.losses)


def outer_loss(logits: Tensor, labels: Tensor, penalty: Tensor, settings: Settings) -> Tensor:
    """The known queries' cross-entropy over real and synthetic classes, plus β R."""
    entropy = nn.functional.cross_entropy(
        logits.flatten(0, -2), labels.expand(logits.shape[:-1]).flatten(), ignore_index=UNKNOWN
    )
    return entropy + settings.hierarchy_weight * penalty.mean()


def meta_train(
    learner: nn.Module,
    loss: Callable[..., Tensor],
    validate: Callable[[], float] | None,
    settings: Settings,
    *,
    next_inputs: Callable[[], Sequence[Tensor]] | None = None,
    backbone: nn.Module | None = None,
    backbone_lr: float = 0.0,
    show_progress: bool = True,
    checkpoint: Path | None = None,
) -> History:
    """Train `learner`, and leave it at the check with the highest `validate()`.

    The untrained state is a candidate too, so meta-training never validates worse than none.
    Under `torch.distributed`, gradients and scores are averaged over the ranks. Each step takes
    `loss(*next_inputs())`, which `settings.cuda_graph` may replay. It runs eagerly if it has no
    `next_inputs`, or if they come through a backbone that is being tuned.

    A killed run goes on from its last check in `checkpoint`, which a finished run removes.
    """
    steps, history, tuned = settings.meta_steps, History(), backbone if backbone_lr else None
    trained = nn.ModuleList([learner] if tuned is None else [learner, tuned])
    # Loading can exchange a module's parts, so it comes before their parameters are listed.
    saved = _load(checkpoint, trained) if checkpoint and checkpoint.exists() else None
    named = [(name, p) for name, p in learner.named_parameters() if p.requires_grad]
    hyperparameter_lr = _HYPERPARAMETER_TRAVEL / max(steps, 40)
    groups: list[tuple[Iterable[nn.Parameter], float]] = [
        ([p for name, p in named if "hyperparameters." not in name], settings.meta_lr),
        ([p for name, p in named if "hyperparameters." in name], hyperparameter_lr),
    ]
    if tuned is not None:
        groups.append(([p for p in tuned.parameters() if p.requires_grad], backbone_lr))
    parameters = [p for group, _ in groups for p in group]
    if not parameters or not steps:
        return history
    optimizer = _OPTIMIZERS[settings.meta_optimizer](
        [{"params": group, "lr": lr} for group, lr in groups]
    )
    capture = settings.cuda_graph and next_inputs is not None and not backbone_lr
    differentiate = GraphedGradients(loss, parameters, capture)
    best, interval = copy.deepcopy(trained.state_dict()), math.ceil(steps / _CHECKS)

    def check(step: int) -> None:
        nonlocal best
        if validate is not None:
            with torch.no_grad():
                history.scores[step] = (
                    sum(distributed.gather(validate())) / distributed.world_size()
                )
        if history.best_step == step:
            best = copy.deepcopy(trained.state_dict())

    try:
        if saved:
            best, history = saved.best, saved.history
            _resume(saved, optimizer, next_inputs)
        else:
            check(0)
        remaining = range(len(history.losses) + 1, steps + 1)
        for step in progress(remaining, "Meta-training", show=show_progress):
            falls = (step - 1) // (settings.meta_decay_every or steps)
            for group, (_, lr) in zip(optimizer.param_groups, groups, strict=True):
                group["lr"] = lr * 0.1**falls
            with torch.enable_grad():
                value, gradients = differentiate(*(next_inputs() if next_inputs else ()))
            history.losses.append(_update(optimizer, parameters, value, gradients, step))
            if step % interval == 0 or step == steps:
                check(step)
                if step - history.best_step >= _PATIENCE * interval:
                    break
                if checkpoint:
                    _save(checkpoint, trained, optimizer, best, history)
    finally:
        trained.load_state_dict(best)
        optimizer.zero_grad()
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return history


def _save(
    path: Path,
    trained: nn.Module,
    optimizer: torch.optim.Optimizer,
    best: dict[str, Tensor],
    history: History,
) -> None:
    parts = {"now": trained.state_dict(), "best": best, "generator": {"cpu": torch.get_rng_state()}}
    if (device := _device(optimizer)).type != "cpu":
        parts["generator"][device.type] = torch.get_device_module(device).get_rng_state(device)
    parts |= optimizer.state_dict()["state"]
    tensors = {f"{part}/{key}": t for part, state in parts.items() for key, t in state.items()}
    META_CHECKPOINT.write(path, tensors, {"losses": history.losses, "scores": history.scores})


class _Saved(NamedTuple):
    best: dict[str, Tensor]  # the state that has validated best
    moments: dict[int, dict[str, Tensor]]  # the optimiser's, by the parameter's number
    generators: dict[str, Tensor]  # by the type of device
    history: History


def _load(path: Path, trained: nn.Module) -> _Saved:
    """Give `trained` its state at the checkpoint, and return the rest of that."""
    with META_CHECKPOINT.read(path) as (tensors, metadata):
        parts = {name: under(f"{name}/", tensors) for name in {k.split("/")[0] for k in tensors}}
        trained.load_state_dict(parts["now"])
        scores = {int(step): score for step, score in metadata["scores"].items()}
        moments = {int(name): state for name, state in parts.items() if name.isdigit()}
        history = History(metadata["losses"], scores)
        return _Saved(parts["best"], moments, parts["generator"], history)


def _resume(
    saved: _Saved, optimizer: torch.optim.Optimizer, next_inputs: Callable[[], object] | None
) -> None:
    """Restore the optimiser and the generators, and skip the inputs of the steps that are done."""
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved.moments})
    for _ in saved.history.losses:
        if next_inputs:
            next_inputs()
    generators = saved.generators
    torch.set_rng_state(generators["cpu"])
    if (device := _device(optimizer)).type in generators.keys() - {"cpu"}:
        torch.get_device_module(device).set_rng_state(generators[device.type], device)


def _device(optimizer: torch.optim.Optimizer) -> torch.device:
    return next(p.device for group in optimizer.param_groups for p in group["params"])


def _update(
    optimizer: torch.optim.Optimizer,
    parameters: list[nn.Parameter],
    loss: Tensor,
    gradients: Sequence[Tensor],
    step: int,
) -> float:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.contiguous()
    distributed.average(p.grad for p in parameters if p.grad is not None)
    if not nn.utils.clip_grad_norm_(parameters, 5.0).isfinite():
        raise FloatingPointError(
            f"Meta-training diverged at step {step}: the loss is {loss.item():g} and its gradient "
            "is not finite. The ODEs keep their last good state. Lower `meta_lr`, and check the "
            "features for NaN."
        )
    optimizer.step()
    return loss.item()

"""Ordinary supervised training on decoded images, with a checkpoint after each epoch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins._support.storage import TRAINING_CHECKPOINT
from hdfa_plugins._support.structures import under
from hdfa_plugins.experiments.fingerprints import code_digest, fingerprint
from hdfa_plugins.experiments.pixels import augment, to_float

_CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16")  # instruction sets, as torch names them


@dataclass(frozen=True)
class Schedule:
    """Nesterov's SGD, or Adam. The rate warms up and follows a cosine, or falls in steps."""

    epochs: int
    lr: float
    batch_size: int = 128
    weight_decay: float = 5e-4
    cosine: bool = True
    tenfold_fall_every: int = 0  # epochs; 0 keeps the rate
    warm_up: float = 0.1  # the share of the epochs in which a cosine's rate rises
    adam: bool = False

    def rate(self, epochs_done: float) -> float:
        if self.cosine:
            done = epochs_done / self.epochs
            return self.lr * min(1, done / self.warm_up + 0.01) * (1 + math.cos(math.pi * done)) / 2
        return self.lr * 0.1 ** (epochs_done // (self.tenfold_fall_every or math.inf))

    def optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        kind = (
            torch.optim.Adam if self.adam else partial(torch.optim.SGD, momentum=0.9, nesterov=True)
        )
        return kind(module.parameters(), self.lr, weight_decay=self.weight_decay)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, _CPU_BFLOAT16))


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16, which needs no loss scaling, on a device that has it."""
    native = has_bfloat16(device)
    # Cached casts would go stale in a block that spans optimiser steps.
    return torch.autocast(
        device.type, torch.bfloat16 if native else None, enabled=native, cache_enabled=False
    )


def network_name(caller: str, device: torch.device, *parts: object) -> str:
    """Names a trained network by `parts`, by its precision, and by the code that trains it.

    That code is the file `caller`, which has the loss, with the backbones, the augmentation and
    this loop. The rest of the package cannot change the network, which may have taken hours.
    """
    shared = (Path(__file__).with_stem(name) for name in ("backbones", "pixels", "training"))
    return fingerprint(*parts, has_bfloat16(device), code_digest(Path(caller), *shared))


def train(
    module: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    pixels: Tensor,
    labels: Tensor,
    schedule: Schedule,
    seed: int,
    checkpoint: Path | None = None,
) -> float:
    """Minimise `loss(images, labels)` over `module`, and return the seconds that took in all.

    A run goes on from its `checkpoint`, to the same result as an unbroken one.
    """
    device, optimizer = next(module.parameters()).device, schedule.optimizer(module)
    done, seconds = resume(checkpoint, module, optimizer)
    pixels, labels = pixels.to(device), labels.to(device)
    module.train()
    for epoch in progress(range(done, schedule.epochs), "Training the network"):
        start = time.perf_counter()
        with seeded(seed * 100_003 + epoch, device):
            order, total = torch.randperm(len(labels), device="cpu").to(device), torch.zeros(())
            batches = order.tensor_split(math.ceil(len(labels) / schedule.batch_size))
            for step, rows in enumerate(batches):
                optimizer.param_groups[0]["lr"] = schedule.rate(epoch + step / len(batches))
                with mixed_precision(device):
                    value = loss(augment(pixels[rows]), labels[rows])
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                total = total + value.detach()
        if not total.isfinite():
            raise FloatingPointError(
                f"The loss is not finite in epoch {epoch + 1}. Lower the learning rate."
            )
        seconds += time.perf_counter() - start
        save_epoch(checkpoint, module, optimizer, epoch + 1, seconds)
    optimizer.zero_grad()
    return seconds


def save_epoch(
    checkpoint: Path | None,
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    epochs: int,
    seconds: float,
) -> None:
    if checkpoint:
        moments = {
            f"optimizer/{index}/{name}": value
            for index, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }
        reached = {"epochs": epochs, "seconds": seconds}
        TRAINING_CHECKPOINT.write(checkpoint, module.state_dict() | moments, reached)


def resume(
    checkpoint: Path | None, module: nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[int, float]:
    """Load any checkpoint that there is. The epochs that are done, and the seconds they took."""
    if not (checkpoint and checkpoint.exists()):
        return 0, 0.0
    with TRAINING_CHECKPOINT.read(checkpoint) as (tensors, metadata):
        for index, parameter in enumerate(module.parameters()):
            for name, value in under(f"optimizer/{index}/", tensors).items():
                # A moment takes its parameter's memory format. Adam's step count stays as it is.
                moment = torch.empty_like(parameter).copy_(value) if value.ndim else value
                optimizer.state[parameter][name] = moment
        module.load_state_dict({k: t for k, t in tensors.items() if not k.startswith("optimizer/")})
        return metadata["epochs"], metadata["seconds"]


def run_network(network: nn.Module, pixels: Tensor, batch_size: int = 256) -> Tensor:
    """The network's outputs for uint8 images, in eval mode, on the CPU."""
    device = next(network.parameters()).device
    with evaluating(network), mixed_precision(device):
        parts = [network(to_float(part.to(device))) for part in pixels.split(batch_size)]
    return torch.cat(parts).float().cpu()

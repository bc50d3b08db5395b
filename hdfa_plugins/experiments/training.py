"""Ordinary supervised training on decoded images, with a checkpoint after each epoch."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from hdfa_plugins._support.formats import TRAINING_CHECKPOINT
from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.experiments.pixels import augment, to_float


@dataclass(frozen=True)
class Schedule:
    """SGD with Nesterov momentum. The rate warms up and follows a cosine, or falls in steps."""

    epochs: int
    lr: float
    batch_size: int = 128
    weight_decay: float = 5e-4
    cosine: bool = True
    tenfold_fall_every: int = 0  # epochs; 0 keeps the rate

    def rate(self, epochs_done: float) -> float:
        if self.cosine:
            done = epochs_done / self.epochs
            return self.lr * min(1, done / 0.1 + 0.01) * (1 + math.cos(math.pi * done)) / 2
        return self.lr * 0.1 ** (epochs_done // (self.tenfold_fall_every or math.inf))

    def optimizer(self, module: nn.Module) -> torch.optim.SGD:
        return torch.optim.SGD(
            module.parameters(),
            self.lr,
            momentum=0.9,
            nesterov=True,
            weight_decay=self.weight_decay,
        )


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16, which needs no loss scaling, on a GPU that has it. Elsewhere it is slower."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    # Cached casts would go stale in a block that spans optimiser steps.
    return torch.autocast(
        device.type, torch.bfloat16 if native else None, enabled=native, cache_enabled=False
    )


def fingerprint(*parts: object) -> str:
    """Names a checkpoint by all that determines it."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(
            part.cpu().contiguous().numpy().data
            if isinstance(part, Tensor)
            else repr(part).encode()
        )
    return digest.hexdigest()[:16]


@cache
def code_digest() -> str:
    """Changes with the package's code and weights."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return fingerprint(*(p.read_bytes() for p in files if p.suffix in (".py", ".safetensors")))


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
    done, seconds = (
        _resume(checkpoint, module, optimizer) if checkpoint and checkpoint.exists() else (0, 0.0)
    )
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
        if checkpoint:
            momenta = {
                f"momentum.{k}": s["momentum_buffer"]
                for k, s in optimizer.state_dict()["state"].items()
            }
            TRAINING_CHECKPOINT.write(
                checkpoint,
                module.state_dict() | momenta,
                {"epochs": epoch + 1, "seconds": seconds},
            )
    optimizer.zero_grad()
    return seconds


def _resume(checkpoint: Path, module: nn.Module, optimizer: torch.optim.SGD) -> tuple[int, float]:
    with TRAINING_CHECKPOINT.read(checkpoint) as (tensors, metadata):
        for index, parameter in enumerate(module.parameters()):
            if (momentum := tensors.pop(f"momentum.{index}", None)) is not None:
                buffer = torch.empty_like(parameter).copy_(momentum)
                optimizer.state[parameter]["momentum_buffer"] = buffer
        module.load_state_dict(tensors)
        return metadata["epochs"], metadata["seconds"]


def run_network(network: nn.Module, pixels: Tensor, batch_size: int = 256) -> Tensor:
    """The network's outputs for uint8 images, in eval mode, on the CPU."""
    device = next(network.parameters()).device
    with evaluating(network), mixed_precision(device):
        parts = [network(to_float(part.to(device))) for part in pixels.split(batch_size)]
    return torch.cat(parts).float().cpu()

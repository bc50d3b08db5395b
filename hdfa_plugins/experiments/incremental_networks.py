"""Any model as a backbone and a linear head, which is how the baselines take it."""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.models.utils import avalanche_model_adaptation
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import Path, leaves
from hdfa_plugins.avalanche._attachment import locate_head
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.tasks.incremental import body
from hdfa_plugins.tasks.incremental.pretrained import classifies_well
from hdfa_plugins.tasks.incremental.samples import Samples, read_all, spread_over
from hdfa_plugins.tasks.incremental.taps import features_of, head_of

_EXAMPLES = 256


class Anatomy(NamedTuple):
    """What running a model on some of the first data shows."""

    heads: tuple[str, ...]
    logits: Path  # where they are in the model's output
    features: Tensor  # of some samples
    untrained: bool  # whether its body has yet to learn anything, and can

    @classmethod
    def of(
        cls, model: nn.Module, experience: Any, head: str | None, device: torch.device
    ) -> "Anatomy":
        with seeded(0, device):
            model, data = copy.deepcopy(model), Samples.of(experience.dataset)
            avalanche_model_adaptation(model, experience)
            optimizer = torch.optim.SGD(model.to(device).parameters())
            options: Any = {"criterion": _reads_all, "evaluator": EvaluationPlugin()}
            feed = Feeder(Naive(model=model, optimizer=optimizer, **options), device)
            logits = locate_head(feed, model, data, head)
            features, _ = read_all(feed, [model], data, spread_over(len(data), _EXAMPLES))
            data = feed.labelled(data, torch.tensor(list(map(int, experience.dataset.targets))))
            learns = body.features_can_move(model, feed.heads)
            untrained = learns and not classifies_well(feed, model, feed.heads, data)
        return cls(feed.heads, logits, features, untrained)

    def with_bare_logits(self, model: nn.Module) -> nn.Module:
        """Avalanche's strategies take no tuple or dict, such as Hugging Face's models return."""
        if self.logits:
            model.register_forward_hook(partial(_entry, self.logits))
        return model

    def split(self, model: nn.Module, classes: int) -> Any:
        """`backbone`, then `head`, which is the model's own if that is linear and wide enough."""
        head, shape = head_of(model, self.heads[0]), (classes, self.features.shape[1])
        if isinstance(head, Tensor):
            head.requires_grad_(False)
        elif not self.heads[0]:
            model = nn.Identity()
        elif not isinstance(head, nn.Conv2d):
            model.set_submodule(self.heads[0], nn.Identity())
        if not (type(head) is nn.Linear and head.weight.shape == shape):
            head = nn.Linear(*shape[::-1]).to(self.features.device)
        return nn.Sequential(OrderedDict(backbone=_Body(model, self.heads), head=head))


def _reads_all(output: Any, labels: Tensor) -> Tensor:
    """A stand-in for a loss, under which any matrix of the output may be the logits."""
    return torch.stack([x.sum() for x in leaves(output).values() if isinstance(x, Tensor)]).sum()


def _entry(path: Path, model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return leaves(output)[path]


class _Body(nn.Module):
    def __init__(self, model: nn.Module, heads: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.heads = model, heads

    def forward(self, x: Tensor) -> Tensor:
        return features_of(self.model, self.heads, partial(self.model, x))

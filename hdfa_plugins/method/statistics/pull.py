"""Drawing a new class toward the base classes that it resembles."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hdfa_plugins._support.migrations import absent_hook

_SHARPNESS = 7.0  # from cosines to the logits that weigh the base classes


class Pull(nn.Module):
    """Turns a class's mean, and moves its samples along. Its length and their spread stay.

        direction ← direction + weight / samples · Σ softmax(7 · cosines) · base class's direction

    Much of a few samples' mean is chance, and what it shares with base classes is less so.
    """

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(()))
        self.register_load_state_dict_pre_hook(absent_hook)

    def forward(
        self, mean: Tensor, count: Tensor, landmarks: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        """(..., ways, d) means of `count` samples, toward the `kept` unit (..., K, d) landmarks."""
        direction = normalize(mean, dim=-1)
        shares = (_SHARPNESS * direction @ landmarks.mT).exp()
        shares = normalize(shares if kept is None else shares * kept.unsqueeze(-2), 1, -1)
        turned = normalize(direction + self.weight / count * shares @ landmarks, dim=-1)
        return mean + mean.norm(dim=-1, keepdim=True) * (turned - direction)

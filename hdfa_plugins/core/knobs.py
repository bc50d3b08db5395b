"""The few named numbers that meta-training on a user's data tunes beside the flows."""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import nn

from hdfa_plugins._migrations.tensors import knobs_hook
from hdfa_plugins.core.flows import bounded_exp


class TunedKnobs(nn.Module):
    """Calling it gives each knob's positive `start` times a bounded function of its `log_gain`."""

    def __init__(self, starts: Mapping[str, float], tuned: bool) -> None:
        super().__init__()
        self.names, self.start, self.log_gain = list(starts), nn.Module(), nn.Module()
        for name, value in starts.items():
            self.start.register_buffer(name, torch.tensor(float(value)))
            setattr(self.log_gain, name, nn.Parameter(torch.zeros(()), tuned))
        self.register_load_state_dict_pre_hook(knobs_hook)

    def forward(self) -> SimpleNamespace:
        start, log_gain = (
            torch.stack([getattr(part, name) for name in self.names])
            for part in (self.start, self.log_gain)
        )
        return SimpleNamespace(**dict(zip(self.names, start * bounded_exp(log_gain), strict=True)))

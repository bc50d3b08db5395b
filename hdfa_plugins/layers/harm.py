"""A guard against earlier layers that make the classes harder to tell apart."""

import math

import torch
from torch import Tensor

from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.core.summaries import Block

# A network's last layer flatters the classes that it has trained on, by a point or two, while the
# earlier layers still gain several on later classes. So only a large and sure loss counts.
_LEAST_LOSS = 0.03  # of the accuracy
_ERRORS = 2.0  # standard errors, by a sign test
_MEMORISED = 0.95  # An accuracy above this says that the network has trained on these samples.


@torch.no_grad()
def do_harm(features: Tensor, labels: Tensor, widths: tuple[int, ...]) -> bool:
    """Whether (N, d) multi-layer features classify clearly worse than the last layer's alone.

    The earlier layers have these `widths`. Every other sample of a class is learned, and the rest
    are asked about.
    """
    groups = [rows for rows in by_label(labels).values() if len(rows) > 1]
    if len(groups) < 2:
        return False
    last = _answered_rightly(features[:, : -sum(widths)], groups, ())
    if last.float().mean() > _MEMORISED:
        return False
    joined = _answered_rightly(features, groups, widths)
    wins, losses = int((joined & ~last).sum()), int((last & ~joined).sum())
    return losses - wins > max(_LEAST_LOSS * len(last), _ERRORS * math.sqrt(wins + losses))


def _answered_rightly(features: Tensor, groups: list[Tensor], widths: tuple[int, ...]) -> Tensor:
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    model = Model.of_width(features.shape[1], Settings(probes=0, augment=False), features)
    model.layer_widths = widths
    model.classifier.transform.fit(features, None, nonlinear=True, soft=False)
    model.settle(features)
    x = model.embed(features)
    model.learn((Block(k, x[rows[::2]]) for k, rows in enumerate(groups)), len(groups))
    model.refit()
    asked = [rows[1::2] for rows in groups]
    answers = model.classifier.scores(features[torch.cat(asked)]).argmax(1)
    return answers == torch.repeat_interleave(answers.new_tensor(list(map(len, asked))))

"""From a training batch's labels to the targets of the plugin's cross-entropy."""

import torch
from torch import Tensor, nn

from hdfa_plugins.core.head import HyperbolicClassifier

IGNORED = -100  # torch's target for a sample that has no loss
_NEVER = -1e4  # the logit of an id that no batch has had


class Targets:
    """The logits' columns are the real classes, `synthetic` ones, and then the virtual ones.

    A virtual class is a label that occurs only in training batches, such as that of a rotated image
    (Zhu et al., "Prototype Augmentation and Self-Supervision for Incremental Learning", 2021). It
    has a row in `weight`, under its id, and is never predicted. Negative labels, the criterion's
    `ignore_index`, and virtual ids for which there is no room yet have no loss.
    """

    def __init__(self, classifier: HyperbolicClassifier) -> None:
        self.classifier, self.ignore_index = classifier, IGNORED
        self.weight = nn.Parameter(classifier.weight.detach()[:0].clone())
        self._met = self.weight.new_zeros(0, dtype=torch.bool)
        self._columns, self._made_for = classifier.classes, tuple[int, ...]()

    def make_room(self, ids: Tensor, width: int) -> None:
        """If some of `ids` are virtual, grow to all ids below `width`. It waits for the device."""
        virtual = ~torch.isin(ids, self.classifier.classes) & (ids != self.ignore_index)
        if (needed := int(ids.where(virtual, -1).max()) + 1) > len(self.weight):
            more = max(needed, width) - len(self.weight)
            self.weight = nn.Parameter(nn.functional.pad(self.weight.detach(), (0, 0, 0, more)))
            self._met = nn.functional.pad(self._met, (0, more))

    def tensors(self) -> tuple[Tensor, ...]:
        """Those that `losses` reads."""
        return self.classifier.classes, self._met, self._columns

    def losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's cross-entropy, and whether it has one. Labels are ids, or shares by id."""
        real, first_virtual = self.classifier.classes, logits.shape[1] - len(self.weight)
        ids = labels.long() if labels.ndim == 1 else labels.argmax(1)
        target = self._columns_of(ids, first_virtual)
        counted = target != IGNORED
        if len(self.weight):
            every = torch.arange(first_virtual, logits.shape[1], device=ids.device)
            self._met |= (target[:, None] == every).any(0)
            logits = logits + nn.functional.pad(_NEVER * ~self._met, (first_virtual, 0))
        if labels.ndim == 2:
            # Label smoothing also gives a share to classes that have yet to arrive.
            virtual = labels[:, : len(self.weight)] * self._met[: labels.shape[1]]
            margins = first_virtual - len(real), len(self.weight) - virtual.shape[1]
            shares = torch.cat([labels[:, real], nn.functional.pad(virtual, margins)], 1)
            target = nn.functional.normalize(shares.to(logits), 1) * counted[:, None]
        return nn.functional.cross_entropy(logits, target, reduction="none"), counted

    def _columns_of(self, ids: Tensor, first_virtual: int) -> Tensor:
        real, room = self.classifier.classes, len(self.weight)
        if self._made_for != (sizes := (len(real), first_virtual, room)):
            # The last entry serves the ids that are negative or too large.
            columns = real.new_full((max(int(real.max()) + 1, room) + 1,), IGNORED)
            columns[:room] = torch.arange(first_virtual, first_virtual + room, device=real.device)
            columns[real] = torch.arange(len(real), device=real.device)
            if 0 <= self.ignore_index < len(columns):
                columns[self.ignore_index] = IGNORED
            self._columns, self._made_for = columns, sizes
        return self._columns[ids.clamp(-1, len(self._columns) - 1)]

"""Small Tasksets over Gaussian classes whose means are a linear map of their attributes."""

import learn2learn as l2l
import torch
from learn2learn.data import transforms as t
from torch.utils.data import Dataset

from hdfa_plugins.core.settings import Settings

DIM, CLASSES = 16, 40
TRAIN, VAL, TEST = range(20), range(20, 30), range(30, 40)
_generator = torch.Generator().manual_seed(0)
ATTRIBUTES = torch.randn(CLASSES, 6, generator=_generator)
MEANS = ATTRIBUTES @ torch.randn(6, DIM, generator=_generator) / 2
# Most of the spread lies along four axes, which only the base classes can reveal.
SPREAD = torch.tensor([4.0] * 4 + [0.5] * (DIM - 4))


class Blobs(Dataset):
    """Items are (feature, name(class), an extra)."""

    def __init__(self, sizes=(12,) * CLASSES, name=int, seed=0):
        self.rows = torch.repeat_interleave(torch.tensor(sizes))
        noise = torch.randn(len(self.rows), DIM, generator=torch.Generator().manual_seed(seed))
        self.x = MEANS[self.rows] + SPREAD * noise
        self.names = [name(row) for row in self.rows.tolist()]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.names[index], index

    def indices(self, samples):
        return (samples[:, None] == self.x).all(-1).int().argmax(-1).tolist()

    def ids(self, samples):
        return [self.names[index] for index in self.indices(samples)]


def taskset(data=None, classes=None, ways=3, samples=6, extra=(), num_tasks=-1):
    data = l2l.data.MetaDataset(Blobs() if data is None else data)
    chosen = None if classes is None else list(classes)
    steps = [
        t.FusedNWaysKShots(data, ways, samples, filter_labels=chosen),
        t.LoadData(data),
        t.RemapLabels(data),
        t.ConsecutiveLabels(data),
        *extra,
    ]
    return l2l.data.Taskset(data, steps, num_tasks=num_tasks)


def three(wrapper, *arguments, data=None, episodes=20, **options):
    """Training, validation and test tasks."""
    data = Blobs() if data is None else data
    return [
        wrapper(taskset(data, part, **options), *arguments, episodes=episodes)
        for part in (TRAIN, VAL, TEST)
    ]


def quick(**changes):
    return Settings.episodic(
        **(
            {"meta_steps": 2, "meta_batch": 2, "flow_width": 8}
            if changes.get("meta_steps") != 0
            else {}
        )
        | changes
    )

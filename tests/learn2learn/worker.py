"""Fits both learners, alone or under torchrun, and writes what this rank ends with."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from hdfa_plugins.learn2learn import FewShotLearner, OpenSetTasks, ZeroShotLearner, ZeroShotTasks
from tests.learn2learn.support import ATTRIBUTES, DIM, quick, three


def train(folder, rank=0):
    settings, ends = quick(meta_steps=4, meta_batch=4), {}
    for kind, tasks in (
        (FewShotLearner, three(OpenSetTasks, 2)),
        (ZeroShotLearner, three(ZeroShotTasks, ATTRIBUTES)),
    ):
        torch.manual_seed(rank)
        backbone = nn.Linear(DIM, 6, bias=False)
        learner = kind(backbone, settings).fit(*tasks[:2], backbone_lr=0.02)
        learner.save(folder / f"{kind.__name__}-{rank}.safetensors")
        ends[kind.__name__] = {
            "core": learner._core.state_dict(),
            "backbone": backbone.state_dict(),
            "best_step": learner.history.best_step,
        }
    return ends


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.save(train(folder, rank), folder / f"rank-{rank}.pt")
    dist.destroy_process_group()

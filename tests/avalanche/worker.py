"""Runs in a process of its own: `python -m tests.avalanche.worker resume|ranks FOLDER`."""

import os
import sys
from pathlib import Path

import dill
import torch
from avalanche.checkpointing import maybe_load_checkpoint, save_checkpoint
from avalanche.training.determinism.rng_manager import RNGManager
from avalanche.training.plugins import ReplayPlugin
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins import HyperbolicClassifier
from hdfa_plugins._support.storage import Format
from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import classic, mlp, naive, quick

SETUPS = {
    "own-exemplars": lambda: naive(mlp(), quick()),
    "growing-head": lambda: naive(mlp(HyperbolicClassifier(16)), ReplayPlugin(30), quick()),
}


def plugin_of(strategy):
    return next(p for p in strategy.plugins if isinstance(p, HDFAPlugin))


def train_with_checkpoints(name, load=None, folder=None):
    RNGManager.set_random_seeds(0)
    benchmark, strategy, done = classic(), SETUPS[name](), 0
    if load:
        strategy, done = maybe_load_checkpoint(strategy, load)
    for index in range(done, 3):
        strategy.train(benchmark.train_stream[index])
        if folder:
            dill.settings["byref"] = True
            save_checkpoint(strategy, folder / f"{name}-{index}.pkl")
    return plugin_of(strategy).predictor()


def train_on_ranks(wrap):
    """A still backbone, then a moving one. The first is comparable with a single process."""
    plugins = []
    for lr in (0.0, 0.02):
        torch.manual_seed(0)
        model, plugin = mlp(), quick()
        strategy = naive(wrap(model), plugin, optimizer=torch.optim.SGD(model.parameters(), lr))
        strategy.train(classic().train_stream)
        plugins.append(plugin)
    return plugins


if __name__ == "__main__":
    task, folder = sys.argv[1], Path(sys.argv[2])
    if task == "resume":
        for path in sorted(folder.glob("*-[01].pkl")):
            predictor = train_with_checkpoints(path.stem[:-2], load=path)
            torch.save(predictor.state_dict(), path.with_suffix(".pt"))
    else:
        from avalanche.distributed import DistributedHelper

        DistributedHelper.init_distributed(0, backend="gloo", use_cuda=False)
        rank = os.environ["RANK"]
        for index, plugin in enumerate(train_on_ranks(DistributedDataParallel)):
            state = torch.nn.ModuleDict(
                {"learner": plugin._state.known.model, "predictor": plugin.predictor()}
            )
            torch.save(state.state_dict(), folder / f"{index}-{rank}.pt")
        Format("test").write(folder / f"written-by-{rank}", state.state_dict(), {})
        torch.distributed.destroy_process_group()

"""Restarts and ranks, each in real processes."""

import os
import subprocess
import sys
from pathlib import Path

import dill
import torch

from tests.avalanche.support import blobs
from tests.avalanche.worker import SETUPS, train_on_ranks, train_with_checkpoints


def launch(*arguments):
    environment = os.environ | {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_a_resumed_run_equals_the_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setitem(dill.settings, "byref", True)
    for name in SETUPS:
        train_with_checkpoints(name, folder=tmp_path)
    launch("-m", "tests.avalanche.worker", "resume", tmp_path)
    for name in SETUPS:
        unbroken = train_with_checkpoints(name).state_dict()
        for index in (0, 1):
            resumed = torch.load(tmp_path / f"{name}-{index}.pt")
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch(*torchrun, *loopback, "-m", "tests.avalanche.worker", "ranks", tmp_path)
    assert [path.name for path in tmp_path.glob("written-*")] == ["written-by-0"]
    x, y = blobs(seed=1).tensors
    for index, single in enumerate(train_on_ranks(lambda model: model)):
        first, second = (torch.load(tmp_path / f"{index}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert first["learner.statistics.count"].tolist() == [24] * 10
        predictor = single.predictor()
        expected = predictor(x)
        predictor.load_state_dict(
            {
                k.removeprefix("predictor."): v
                for k, v in first.items()
                if k.startswith("predictor.")
            }
        )
        assert (predictor(x).argmax(1) == y).float().mean() > 0.9
        if index == 0:
            # Statistics are held about a sample of the first data, which the ranks draw otherwise.
            def raw(state):
                unit, shift = (state[f"classifier.transform.{name}"] for name in ("unit", "shift"))
                means = state["statistics.mean"][state["statistics.classes"].argsort()]
                return means * unit + shift, state["statistics.factor"].square().sum(
                    (0, 1)
                ) * unit**2

            ranks = {k.removeprefix("learner."): v for k, v in first.items()}
            torch.testing.assert_close(
                raw(ranks), raw(single._state.known.model.state_dict()), atol=1e-3, rtol=1e-3
            )
            assert torch.equal(predictor(x).argmax(1), expected.argmax(1))

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.learn2learn.worker import train


def test_two_ranks_end_where_one_process_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [*torchrun, *address, "-m", "tests.learn2learn.worker", str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
        check=True,
        timeout=300,
    )
    written = {path.name for path in tmp_path.glob("*.safetensors")}
    assert written == {"FewShotLearner-0.safetensors", "ZeroShotLearner-0.safetensors"}
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(end["best_step"] > 0 for end in first.values())
    torch.testing.assert_close(first, train(tmp_path), rtol=1e-2, atol=2e-3)

"""What each job asks of a device does not depend on the machine, so a test can hold it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Launches, synchronisations and megabytes. The first and the last leave a little room, for other
# versions of PyTorch.
MOST = {
    "Fit 1,000 classes of 20 × 128": (3600, 15, 105),
    "One answer among them": (70, 2, 0.6),
    "10,000 answers among 1,000 classes of 512 dimensions": (140, 4, 1300),
    "Fit 100 classes of 500 × 512": (4000, 20, 900),
    "A 5-way 5-shot episode": (670, 0, 2.5),
    "An episode with its gradient": (1950, 0, 3),
    "8 episodes with their gradient": (1950, 0, 24),
    "A plugin step": (320, 0, 1.8),
    "A plugin step beside Replay": (320, 0, 1.8),
    "A plugin step of the paper's method": (1380, 0, 2.3),
    "A meta-training step of 8 episodes": (2950, 0, 22),
}
CODE = """
import json, torch
from benchmarks.cost import counts, counting

def known(device):
    x = torch.ones(1000).to(device)
    return lambda: (x.view(10, 100).mT, float((x + x).sum()), x[x > 0], x.cpu())

def copies(device):
    x = torch.ones(9)
    return lambda: (x.to(device)[[0, 1]], x.to(device, non_blocking=True), x[:0].to(device))

def solvers(device):
    x = torch.ones(3, 40, 40).to(device)
    return lambda: (torch.linalg.qr(x), torch.linalg.eigh(x), torch.linalg.eigh(x[:, :9, :9]))

by_eye = {job.__name__: counting.count(job) for job in (known, copies, solvers)}
print(json.dumps(counts.measure() | by_eye))
"""


@pytest.fixture(scope="module")
def counted():
    # The emulation registers itself globally, so it needs a process of its own.
    printed = subprocess.check_output([sys.executable, "-c", CODE], cwd=Path(__file__).parents[2])
    return json.loads(printed)


def test_the_counter_is_right_on_a_job_that_can_be_counted_by_eye(counted):
    assert counted["known"] == [6, 3, 5000]
    assert counted["copies"][:2] == [4, 2]
    assert counted["solvers"][:2] == [3 * 35 + 3 * 100 + 100, 2]


@pytest.mark.parametrize("job", MOST)
def test_no_job_has_grown(job, counted):
    (launches, synchronisations, peak), most = counted[job], MOST[job]
    assert 0 < launches <= most[0] and synchronisations <= most[1] and peak <= most[2] * 1e6

"""What each job asks of a device does not depend on the machine, so a test can hold it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Operations, synchronisations and megabytes. The first and the last leave a little room, for
# other versions of PyTorch.
MOST = {
    "Fit 1,000 classes of 20 × 128": (5600, 20, 105),
    "One answer among them": (140, 2, 0.3),
    "A 5-way 5-shot episode": (1000, 0, 3),
    "An episode with its gradient": (3100, 0, 4),
    "8 episodes with their gradient": (3100, 0, 30),
    "A plugin step": (800, 0, 2.2),
    "A plugin step beside Replay": (800, 0, 2.2),
    "A plugin step of the paper's method": (1300, 9, 2),
    "A meta-training step of 8 episodes": (4300, 0, 27),
}
CODE = """
import json, torch
from benchmarks.cost import counts, counting

def known(device):
    x = torch.ones(1000).to(device)
    return lambda: (x.view(10, 100).mT, float((x + x).sum()), x[x > 0], x.cpu())

print(json.dumps(counts.measure() | {"known": counting.count(known)}))
"""


@pytest.fixture(scope="module")
def counted():
    # The emulation registers itself globally, so it needs a process of its own.
    printed = subprocess.check_output([sys.executable, "-c", CODE], cwd=Path(__file__).parents[2])
    return json.loads(printed)


def test_the_counter_is_right_on_a_job_that_can_be_counted_by_eye(counted):
    assert counted["known"] == [6, 3, 5000]


@pytest.mark.parametrize("job", MOST)
def test_no_job_has_grown(job, counted):
    (operations, synchronisations, peak), most = counted[job], MOST[job]
    assert 0 < operations <= most[0] and synchronisations <= most[1] and peak <= most[2] * 1e6

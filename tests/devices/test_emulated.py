"""Every command, learner and adapter gives the CPU's answers on a second device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.worker import CASES, MODES


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "tests.devices.worker"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_the_emulated_device(case, mode, report):
    found = report[f"{case} {mode}"]
    assert not isinstance(found, str), found
    # Under autocast the user's own network computes in bfloat16.
    assert found < (0.1 if mode == "autocast" and case.startswith(("plugin", "few_shot")) else 5e-3)

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("strategies", [["ddp", "fsdp2"], ["ddp_spawn"]], ids="-".join)
def test_two_processes_equal_one_on_the_joint_batch(strategies):  # C10
    result = subprocess.run(
        [sys.executable, ROOT / "tests/distributed_runs.py", *strategies],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-2500:]
    assert "all checks passed" in result.stdout

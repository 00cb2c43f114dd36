import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed_runs import can_shard_on_cpus

ROOT = Path(__file__).parents[1]


def check(*arguments, launcher=()):
    result = subprocess.run(
        [sys.executable, *launcher, ROOT / "tests/distributed_runs.py", *arguments],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert "all checks passed" in result.stdout


@pytest.mark.parametrize("strategies", [["ddp", "fsdp2"], ["ddp_spawn"]], ids="-".join)
def test_two_processes_equal_one_on_the_joint_batch(strategies):
    check(*strategies)


@pytest.mark.skipif(not can_shard_on_cpus(), reason="gloo cannot average shards yet")
def test_shards_over_tensor_parallelism_equal_the_whole_with_one_collective():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    check("shards", launcher=[*launcher, "--nproc-per-node=4"])

"""Under a cap on memory, large jobs finish and those beyond a stated limit are refused."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from scipy import sparse

import torch_normnets as tn
from torch_normnets.datamodules import GraphDataModule, HullDataModule
from torch_normnets.tasks import fit_norm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")

SPARE_BYTES = 400 * 2**20


def cap_memory():
    import resource

    torch.set_num_threads(1)
    fit_norm(tn.DeepNorm(2), torch.randn(9, 2), torch.ones(9), steps=2)  # loads lazy libraries
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_BYTES, held + SPARE_BYTES))


def run(name):
    torch.manual_seed(0)  # the suite's own seed does not reach this process
    return (JOBS.get(name) or REFUSALS[name][0])()


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), cap_memory) as pool:
        yield lambda name: pool.submit(run, name).result(timeout=120)


def rows(*shape):
    return torch.ones(1).expand(*shape, 8)


def table_with_gradient(height, width, **options):
    head, x = tn.NormDistance(tn.WideNorm(8, **options)), torch.randn(height, 8)
    head.pairwise(x.requires_grad_(), torch.randn(width, 8)).sum().backward()
    return bool(x.grad.norm(dim=1).min() > 0)


def fit_many_features():
    x = torch.randn(50, 20_000) * torch.logspace(-3, 3, 20_000)
    head = fit_norm(tn.MahalanobisNorm(20_000, rank=4), x, torch.ones(50), steps=100)
    return bool((head(x) - 1).abs().max() < 0.01)


# Each with what the plain way would hold in one tensor.
JOBS = {
    "a table, 1.1 GB": lambda: table_with_gradient(1500, 1500, components=8, component_size=16),
    "embedded columns, 0.6 GB": lambda: table_with_gradient(2, 150_000),
    "embedded rows, 0.5 GB": lambda: table_with_gradient(60_000, 2, symmetric=True),
    "neighbours, 0.6 GB": lambda: bool(
        tn.IQE(2).topk(torch.randn(1500, 2), torch.randn(100_000, 2)).values.max() < 1
    ),
    "whitening, 3.2 GB": fit_many_features,
}
REFUSALS = {
    "table": (lambda: tn.IQE(8).pairwise(rows(10**6)), "limit of 64 GiB. Use topk"),
    "batches": (lambda: tn.IQE(8).pairwise(rows(10**5, 1, 99), rows(10**4, 99)), "64 GiB"),
    "neighbours": (lambda: tn.IQE(8).topk(rows(10**6), k=10**5), "64 GiB"),
    "index": (lambda: tn.NormDistance(tn.WideNorm(8)).index(rows(10**8)), "several indexes"),
    "random hull": (lambda: HullDataModule(dim=10**6), "the limit is 9"),
    "few corners": (lambda: HullDataModule(torch.cat([torch.eye(30), -torch.eye(30)])), "is 9"),
    "many corners": (lambda: HullDataModule(torch.randn(5000, 9)), "limit is 500 points"),
    "graph": (
        lambda: GraphDataModule(sparse.coo_array(([1.0], ([0], [1])), shape=(10**10, 10**10))),
        "limit of 20,000,000",
    ),
}


def test_large_jobs_need_little_memory(capped):
    assert {name: capped(name) for name in JOBS} == dict.fromkeys(JOBS, True)


def test_jobs_beyond_a_limit_are_refused(capped):
    for name, (_, message) in REFUSALS.items():
        with pytest.raises(ValueError, match=message):
            capped(name)

"""What the shared harness does not cover: neighbours, memory, subclasses and bad input."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import grad
from torch.nn.utils import prune
from torch.testing import assert_close

import torch_normnets as tn
from benchmarks import torchqmet_twins as twins
from tests.conftest import needs_gpu
from tests.heads import DISTANCES, FEATURES, REPRESENTATIVES
from torch_normnets.all_pairs import nearest


@pytest.mark.parametrize("name", REPRESENTATIVES)
@pytest.mark.parametrize("direction", ["from", "to"])
def test_topk_equals_sorting_the_table(name, direction, monkeypatch, device):
    monkeypatch.setattr(nearest, "TILE_QUERIES", 2)
    monkeypatch.setattr(nearest, "TILE_GALLERY", 7)
    head = DISTANCES[name](device=device)
    x = torch.randn(2, 5, FEATURES, device=device, requires_grad=True)
    y = torch.randn(23, FEATURES, device=device)
    y[3] = torch.nan
    table = head.pairwise(x, y) if direction == "from" else head.pairwise(y, x).mT
    values, indices = head.topk(x, y, k=4, direction=direction)
    assert_close(values, table.sort().values[..., :4])
    assert_close(values, table.gather(-1, indices))
    assert torch.autograd.grad(values.sum(), x)[0].isfinite().all()


def test_the_two_directions_differ():
    head, query, gallery = tn.IQE(1), torch.zeros(1, 1), torch.tensor([[1.0], [-1.0]])
    assert head.topk(query, gallery, k=1).indices.item() == 1
    assert head.topk(query, gallery, k=1, direction="to").indices.item() == 0


@needs_gpu
@pytest.mark.parametrize("name", twins.HEADS)
def test_blocks_on_a_gpu_are_few_and_fit_a_small_card(name):
    head = twins.ours(name, 128).cuda()
    x, blocks = torch.randn(2048, 128, device="cuda", requires_grad=True), []
    getattr(head, "norm", head).pooling.register_forward_hook(lambda *_: blocks.append(None))
    torch.cuda.reset_peak_memory_stats()
    table = head.pairwise(x)
    assert len(blocks) <= 128  # each costs some dozens of launches
    table.sum().backward()
    assert torch.cuda.max_memory_allocated() < 3 * 2**30  # naively up to 16 GiB for one temporary
    assert_close(table[:9], head(x[:9, None], x), rtol=1e-4, atol=1e-4)


def test_every_piece_of_a_fresh_concave_distance_gets_a_gradient():
    for norm in (tn.DeepNorm(16), tn.WideNorm(16), tn.MahalanobisNorm(16)):
        head = tn.ConcaveDistance(norm)
        head(*torch.randn(2, 512, 16)).sum().backward()
        assert (head.slope_drops.grad > 0).all()
        assert (head.knot_gaps.grad > 0).all()


@pytest.mark.parametrize("traced", [False, True])
def test_iqe_gradient_with_tied_starts(traced):
    x = torch.zeros(4, requires_grad=True)
    y = torch.tensor([-1.0, 2.0, 1.0, -3.0], requires_grad=True)
    head = tn.IQE(4, pooling="sum")
    by_x, by_y = torch.func.grad(head, (0, 1))(x, y) if traced else grad(head(x, y), (x, y))
    assert by_y.tolist() == [0, 1, 0, 0]
    assert by_x.sum() == -1


class Warped(tn.Distance):
    def __init__(self):
        super().__init__(3, components=6, pooling="maxmean", symmetric=True)
        self.layer = torch.nn.Linear(3, 6)

    def embed(self, x):
        return self.layer(x).tanh()

    def components(self, x, y):
        return (y - x).relu()


class ForwardOnly(tn.Distance):
    def __init__(self):
        super().__init__(3)
        self.weight = torch.nn.Parameter(torch.rand(3))

    def forward(self, x, y):
        return ((y - x).relu() * self.weight.abs()).sum(-1)


class Doubled(tn.DeepNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Tripled(tn.WideNorm):
    def components(self, z):
        return 3 * super().components(z)


def pruned():
    norm = prune.random_unstructured(tn.DeepNorm(3), "weight", 0.5)
    norm.weight_orig.data.mul_(2)  # `norm.weight` is stale until its hook runs
    return tn.NormDistance(norm)


@pytest.mark.parametrize(
    "make",
    [
        Warped,
        ForwardOnly,
        lambda: tn.NormDistance(Doubled(3)),
        lambda: tn.NormDistance(Tripled(3, symmetric=True, components=8)),
        pruned,
    ],
)
def test_users_subclasses_get_pairwise_and_topk(make, monkeypatch):
    monkeypatch.setattr("torch_normnets.all_pairs.blocks.BLOCK_NUMBERS", 2000)
    head, x = make(), torch.randn(60, 3)
    table, expected = head.pairwise(x), head(x[:, None], x)
    assert_close(table, expected)
    assert table.diagonal().count_nonzero() == 0
    parameters = list(head.parameters())
    assert_close(*(torch.autograd.grad(t.mean(), parameters) for t in (table, expected)))
    assert_close(head.topk(x, k=3).values, expected.sort().values[:, :3])
    assert tn.check_axioms(head).ok


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tn.IQE(20, component_size=16), ValueError, "component_size=16.*in_features=20"),
        (lambda: tn.PQE(10, component_size=4), ValueError, "component_size=4.*in_features=10"),
        (lambda: tn.MRN(10, groups=3), ValueError, "groups=3.*in_features=10"),
        (lambda: tn.MRN(3, groups=3), ValueError, "two features"),
        (lambda: tn.DeepNorm(0), ValueError, "in_features must be at least 1"),
        (lambda: tn.DeepNorm(2.5), TypeError, "in_features must be an integer"),
        (lambda: tn.DeepNorm(2, hidden=64), ValueError, "each layer's width"),
        (lambda: tn.DeepNorm(2, hidden=(3, 4), activation="maxrelu"), ValueError, "even widths"),
        (lambda: tn.DeepNorm(2, activation="tanh"), ValueError, "'relu', 'maxrelu'"),
        (lambda: tn.WideNorm(2, pooling="min"), ValueError, "pooling must be one of"),
        (lambda: tn.DeepNorm(8)(torch.ones(3, 5)), ValueError, r"in_features=8.*\[3, 5\]"),
        (lambda: tn.DeepNorm(2)(torch.ones(2).long()), TypeError, "floating-point"),
        (lambda: tn.baselines.MLP(8)(torch.ones(5)), ValueError, r"in_features=8.*\[5\]"),
        (lambda: tn.NormDistance(tn.baselines.MLP(2)), TypeError, "needs a Norm"),
        (lambda: tn.ConcaveDistance(Doubled(2)), TypeError, "overrides forward"),
        (lambda: tn.IQE(2).pairwise(torch.ones(2)), ValueError, "sets of points"),
        (lambda: tn.IQE(2).topk(torch.ones(3, 2), k=4), ValueError, "k=4.*only 3"),
        (lambda: tn.IQE(1).pairwise(torch.ones(10**6, 1)), ValueError, "GiB.*Use topk"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_the_heads_brings_in_no_heavy_package():
    code = "import sys, torch_normnets, torch_normnets.constraints; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "matplotlib", "scipy", "torchmetrics", "torch._dynamo"} & set(loaded)

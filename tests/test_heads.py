"""The harness that every head goes through."""

import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_normnets as tn
from tests.heads import (
    DISTANCES,
    FEATURES,
    NORMS,
    REPRESENTATIVES,
    array,
    norm_reference,
    reference,
    scrambled,
)
from torch_normnets.all_pairs import blocks, embedded
from torch_normnets.all_pairs import table as tables
from torch_normnets.norms import reductions

every_norm = pytest.mark.parametrize("name", NORMS)
every_distance = pytest.mark.parametrize("name", DISTANCES)
representatives = pytest.mark.parametrize("name", REPRESENTATIVES)


@pytest.fixture(params=["whole", "blocked", "in parts"])
def _blocks(request, monkeypatch):
    """Sends small tables down the paths that large ones take."""
    if request.param == "in parts":
        monkeypatch.setattr(tables, "EMBEDDED_NUMBERS", 110)
    if request.param != "whole":
        monkeypatch.setattr(blocks, "BLOCK_NUMBERS", 40)
        monkeypatch.setattr(blocks, "ACCELERATOR_BLOCK_NUMBERS", 40)
        monkeypatch.setattr(embedded, "TILE_PAIRS", 12)
        monkeypatch.setattr(reductions, "SMALL", 0)


in_blocks = pytest.mark.usefixtures("_blocks")


def points(*shape, **options):
    return torch.randn(*shape, FEATURES, **options)


def brute_force(head, x, y):
    return torch.tensor([[reference(head, a, b) for b in y] for a in x], dtype=torch.float64)


def gradients(value, tensors):
    weights = torch.linspace(-1, 2, value.numel(), dtype=value.dtype).view(value.shape)
    return torch.autograd.grad(value, tensors, weights)


@every_norm
def test_norm_matches_its_formula(name, device):
    norm, x = scrambled(NORMS[name](dtype=torch.float64)).to(device), points(2, 3).double()
    expected = [[norm_reference(norm, array(row)) for row in rows] for rows in x]
    assert_close(norm(x.to(device)).cpu(), torch.tensor(expected, dtype=torch.float64))
    assert norm(x[0, 0].to(device)).shape == ()


@every_distance
@in_blocks
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_call_equals_the_double_loop(name, dtype, device):
    head = scrambled(DISTANCES[name](dtype=dtype, device=device))
    x, y = points(5, dtype=dtype, device=device), points(7, dtype=dtype, device=device)
    expected = brute_force(head, x, y).to(x)
    assert_close(head(x[:, None], y), expected)
    assert_close(head(x[:, None, None], y[None, None])[:, 0], expected)
    assert_close(head(x, y[:5]), expected.diagonal())
    assert_close(head(x[1], y[2]), expected[1, 2])
    assert_close(head.pairwise(x, y), expected)
    with torch.no_grad():
        assert_close(head.pairwise(x, y), expected)
        assert_close(head.pairwise(x), brute_force(head, x, x).to(x))


@representatives
@in_blocks
def test_leading_axes_broadcast(name):
    head, x, y = DISTANCES[name](), points(2, 1, 3), points(3, 4)
    y[1, 2] = x[1, 0, 1]
    assert_close(head.pairwise(x, y), head(x[..., None, :], y[..., None, :, :]))
    assert head.pairwise(x, y)[1, 1, 1, 2] == 0


@every_distance
@in_blocks
def test_pairwise_has_the_gradients_of_the_paired_call(name):
    head = scrambled(DISTANCES[name]())
    x, y = points(2, 6), points(2, 7)
    y[1, 3] = x[1, 4] + 1e-2 * points()
    tensors = [x.requires_grad_(), y.requires_grad_(), *head.parameters()]
    expected = gradients(head(x[:, :, None], y[:, None]), tensors)
    assert_close(gradients(head.pairwise(x, y), tensors), expected, rtol=1e-3, atol=1e-3)


@representatives
@in_blocks
@pytest.mark.parametrize("call", ["forward", "pairwise"])
def test_first_and_second_derivatives(name, call):
    head = scrambled(DISTANCES[name](dtype=torch.float64))
    module = torch.nn.Module()
    module.head, module.forward = head, getattr(head, call)
    names = [key for key, _ in module.named_parameters()]

    def fn(x, y, *parameters):
        return torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), (x, y))

    inputs = [*points(2, 5).double(), *head.parameters()]
    inputs = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(fn, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, inputs, fast_mode=True)


@pytest.mark.parametrize("make", [*NORMS.values(), *DISTANCES.values()], ids=[*NORMS, *DISTANCES])
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0.0, 0.01, 1.0, 300.0]))
def test_axioms_hold_for_any_parameters(make, seed, scale):
    report = tn.check_axioms(scrambled(make(), seed, scale), samples=64, seed=seed)
    assert report.ok, report


@every_distance
@pytest.mark.filterwarnings("ignore:A head.s gain changed")
def test_axioms_hold_after_fused_adam_on_labels_that_break_them(name):
    head, x, y = DISTANCES[name](), points(64), points(64)
    shift = torch.zeros(FEATURES, requires_grad=True)  # some heads have no parameters
    optimizer = torch.optim.Adam([shift, *head.parameters()], lr=0.1, fused=True)
    for _ in range(30):
        optimizer.zero_grad()
        (head(x, y + shift) - (y - x).square().sum(-1) * x[:, 0]).square().mean().backward()
        optimizer.step()
    report = tn.check_axioms(head, samples=256)
    assert report.ok, report


@pytest.mark.parametrize("name", DISTANCES)
def test_options_appear_in_the_guarantees(name):
    guarantees = DISTANCES[name]().guarantees
    assert {"non_negative", "identity", "triangle"} <= guarantees
    both = "both" in name or "wrapped" in name
    assert ("definite" in guarantees) == (both or "definite" in name)
    assert ("symmetric" in guarantees) == (both or "symmetric" in name or "mahalanobis" in name)


@every_distance
@in_blocks
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_points_are_exactly_zero_apart_with_finite_gradients(name, dtype):
    head, x = scrambled(DISTANCES[name](dtype=dtype)), 10 * points(7, dtype=dtype)
    x[5], x[6] = x[0], 0
    table, paired = head.pairwise(x.requires_grad_()), head(x, x)
    zeros = torch.cat([paired, table.diagonal(), table[[0, 5], [5, 0]]])
    assert zeros.count_nonzero() == 0
    assert head.pairwise(x[3:4], x)[0, 3] == 0
    for grad in torch.autograd.grad(table.sum() + paired.sum(), [x, *head.parameters()]):
        assert grad.isfinite().all()


@every_norm
@in_blocks
def test_zero_vector(name):
    norm, x = scrambled(NORMS[name]()), torch.zeros(FEATURES, requires_grad=True)
    assert norm(x) == 0
    assert all(g.isfinite().all() for g in torch.autograd.grad(norm(x), [x, *norm.parameters()]))


@pytest.mark.parametrize("name", [name for name in DISTANCES if name != "mrn-networks"])
@in_blocks
def test_near_points_far_from_the_origin(name):
    head = DISTANCES[name]()
    x = 1000 * points(2).repeat(3, 1) + 1e-3 * points(6)  # no one centre suits both clusters
    expected = brute_force(head, x, x)
    assert_close(head.pairwise(x).double(), expected, rtol=2e-5, atol=1e-8)


@representatives
@in_blocks
def test_empty_batches_and_nan(name):
    head, x, y = DISTANCES[name](), points(5), points(6)
    assert head(x[:0], y[:0]).shape == (0,)
    assert head.pairwise(x[:0], y).shape == (0, 6)
    assert head.pairwise(x, y[:0]).shape == (5, 0)
    assert head.pairwise(points(0, 2), y).shape == (0, 2, 6)
    assert head.topk(x[:0], y, k=2).indices.shape == (0, 2)
    expected = head.pairwise(x, y).detach()
    x[1, 0] = y[4, -1] = expected[1] = expected[:, 4] = torch.nan
    assert_close(head.pairwise(x, y), expected, equal_nan=True)
    assert_close(head(x, y[:5]), expected.diagonal(), equal_nan=True)


@representatives
@in_blocks
def test_torch_modes_and_transforms(name):
    head, x, y = DISTANCES[name](), points(3, 5), points(3, 5)
    paired, table = head(x, y), head.pairwise(x, y)
    with torch.inference_mode():
        assert_close((head(x, y), head.pairwise(x, y)), (paired, table))
    assert_close(torch.vmap(head)(x, y), paired)
    assert_close(torch.vmap(head.pairwise)(x, y), table)
    (expected,) = torch.autograd.grad(head.pairwise(x.requires_grad_(), y).sum(), x)
    assert_close(torch.func.grad(lambda x: head.pairwise(x, y).sum())(x), expected)
    with torch.autocast("cpu"):
        assert_close(head(x, y), paired)
        assert_close(head.pairwise(x.bfloat16(), y), head.pairwise(x.bfloat16().float(), y))
        total = head.pairwise(x, y).sum()
    assert_close(torch.autograd.grad(total, x)[0], expected)


class BothCalls(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x, y):
        return self.head(x, y) + self.head.pairwise(x, y)


@representatives
def test_compile_and_export(name):
    torch.compiler.reset()
    model, x, y = BothCalls(DISTANCES[name]()), points(4).requires_grad_(), points(4)
    expected = model(x, y)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x, y)
    assert_close(compiled, expected)
    assert_close(gradients(compiled, x), gradients(expected, x))
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(model, (x, y), dynamic_shapes=(rows, rows)).module()
    assert_close(exported(x[:3], y[:3]), model(x[:3], y[:3]))


@pytest.mark.parametrize("name", ["deep-symmetric-definite", "wide-symmetric", "wrapped-both"])
def test_a_compiled_table_is_exact_for_near_and_equal_points(name):
    torch.compiler.reset()
    head, x = DISTANCES[name](), 1000 * points(2).repeat(3, 1) + 1e-3 * points(6)
    table = torch.compile(head.pairwise, fullgraph=True, backend="eager")(x)
    assert_close(table.double(), brute_force(head, x, x), rtol=2e-5, atol=0)


@representatives
@in_blocks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(name, dtype):
    head, x = DISTANCES[name](dtype=dtype), 200 * points(5, dtype=dtype)
    table = head.pairwise(x)
    assert table.dtype == dtype
    assert_close(table.double(), brute_force(head, x, x), rtol=0.05, atol=0.02 * table.max().item())


@every_distance
def test_saving_and_loading(name):
    head, x = scrambled(DISTANCES[name]()), points(4)
    file = io.BytesIO()
    torch.save(head.state_dict(), file)
    fresh = DISTANCES[name]()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for copy in (fresh, pickle.loads(pickle.dumps(head))):
        assert torch.equal(copy.pairwise(x), head.pairwise(x))


@every_distance
def test_construction_on_the_meta_device(name):
    with torch.device("meta"):
        assert all(parameter.is_meta for parameter in DISTANCES[name]().parameters())
    head = DISTANCES[name](device="meta", dtype=torch.float64)
    assert all(p.is_meta and p.dtype == torch.float64 for p in head.parameters())
    x = points(3, device="meta", dtype=torch.float64)
    assert head(x, x).shape == (3,)
    scrambled(head.to_empty(device="cpu"), scale=torch.nan).reset_parameters()
    assert head.pairwise(points(3).double()).isfinite().all()


@representatives
def test_wrong_feature_count_names_both_numbers(name):
    head, good, bad = DISTANCES[name](), points(12), torch.randn(12, 5)
    for call in (head, head.pairwise, head.topk):
        for pair in ((good, bad), (bad, good)):
            with pytest.raises(ValueError, match=r"in_features=8.*\[12, 5\]"):
                call(*pair)

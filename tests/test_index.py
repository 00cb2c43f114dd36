"""An index gives the answers of `topk`, and measures few rows."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_normnets as tn
from benchmarks.index import pairs_measured
from tests.heads import DISTANCES, FEATURES, REPRESENTATIVES, scrambled
from tests.test_distances import ForwardOnly, Warped, pruned
from torch_normnets.all_pairs import blocks


def on_a_surface(count, features=FEATURES):
    """The same curved sheet at every call."""
    mixing = torch.randn(2, features, generator=torch.Generator().manual_seed(0))
    return (torch.randn(count, 2) @ mixing).asinh()


def assert_same(head, gallery, queries, ks=(1, 10)):
    index = head.index(gallery)
    for k in ks:
        for direction in ("from", "to"):
            found = index.topk(queries, k, direction=direction)
            expected = head.topk(queries, gallery, k, direction=direction)
            assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return index


@pytest.mark.parametrize("name", [*REPRESENTATIVES, "iqe", "wrapped-both", "concave-wide-both"])
def test_it_equals_topk_and_skips_most_rows(name, device):
    head = DISTANCES[name](device=device)
    gallery, queries = on_a_surface(6001).to(device), on_a_surface(20).to(device)
    index = assert_same(head, gallery, torch.cat([queries, gallery[:2], 9 * queries[:2]]))
    assert pairs_measured(head, lambda: index.topk(queries)) < 0.35 * 20 * 6001


GALLERIES = {
    "unstructured": lambda: torch.randn(3000, FEATURES),
    "duplicates": lambda: on_a_surface(400).repeat(8, 1),
    "all equal": lambda: torch.ones(900, FEATURES),
    "tight clusters": lambda: 1000 * on_a_surface(30).repeat(100, 1) + 1e-3 * on_a_surface(3000),
    "an outlier": lambda: torch.cat([1e12 * on_a_surface(1), on_a_surface(3000)]),
}


@pytest.mark.parametrize("name", ["iqe", "pqe", "deep-maxmean", "wide-symmetric"])
@pytest.mark.parametrize("kind", GALLERIES)
def test_awkward_galleries(name, kind):
    gallery = GALLERIES[kind]()
    queries = torch.cat([gallery[5:9], gallery[9:13] + 1e-3 * torch.randn(4, FEATURES)])
    assert_same(DISTANCES[name](), gallery, queries, ks=(4,))


def test_of_equal_costs_the_earlier_rows_win():
    head, gallery = tn.IQE(2, pooling="sum"), torch.randint(30, (9000, 2)).float()
    queries = torch.randint(30, (20, 2)).float()
    expected = head.pairwise(queries, gallery).argsort(stable=True)[:, :7]
    assert torch.equal(head.topk(queries, gallery, 7).indices, expected)
    assert torch.equal(head.index(gallery).topk(queries, 7).indices, expected)


@pytest.mark.parametrize("name", ["iqe", "polyhedral"])
def test_rows_that_are_not_finite_hide_no_others(name):
    head, gallery, queries = DISTANCES[name](), on_a_surface(3000), on_a_surface(6)
    gallery[::200, 3] = torch.nan
    index = assert_same(head, gallery, queries)
    queries[1] = torch.nan
    assert index.topk(queries).values.isnan().all(1).tolist() == [i == 1 for i in range(6)]


@pytest.mark.parametrize("size", [1, 3, 12, 13, 256, 700])
def test_any_size_and_k(size):
    ks = {1, min(10, size), size // 2 + 1, size}
    index = assert_same(DISTANCES["wide-maxmean"](), on_a_surface(size), torch.randn(2, 3, 8), ks)
    assert len(index) == size
    assert index.topk(torch.ones(0, 8), 1).indices.shape == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_in_small_blocks(dtype, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", 6000)
    head = scrambled(DISTANCES["deep-definite"](dtype=dtype))
    assert_same(head, on_a_surface(2000).to(dtype), on_a_surface(9).to(dtype), ks=(5,))


@pytest.mark.parametrize("make", [Warped, ForwardOnly, pruned])
def test_users_heads(make):
    assert_same(make(), on_a_surface(3000, 3), on_a_surface(9, 3), ks=(5,))


def test_the_values_have_the_gradients_of_topk():
    head, gallery, x = DISTANCES["deep-maxmean"](), on_a_surface(2000), on_a_surface(3)
    tensors = [x.requires_grad_(), *head.parameters()]
    found = head.index(gallery).topk(x), head.topk(x, gallery)
    assert_close(*(torch.autograd.grad(some.values.sum(), tensors) for some in found))


def test_it_notices_new_weights_and_keeps_its_own_gallery():
    head, gallery, x = tn.PQE(FEATURES), on_a_surface(500), on_a_surface(3)
    index = head.index(gallery)
    expected = index.topk(x)
    gallery.zero_()
    assert_close(index.topk(x), expected)
    head(x, x.flip(0)).sum().backward()
    torch.optim.Adam(head.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match="have changed"):
        index.topk(x)


def test_saving_and_loading():
    make, x = DISTANCES["wide-symmetric"], on_a_surface(3)
    head, other = make(), make()
    index = head.index(on_a_surface(1000))
    torch.save(index.state_dict(), "index.pt")
    state = torch.load("index.pt", weights_only=True)
    with pytest.raises(RuntimeError, match="other weights"):
        tn.Index.from_state_dict(other, state)
    other.load_state_dict(head.state_dict())
    assert_close(tn.Index.from_state_dict(other, state).topk(x), index.topk(x))
    with pytest.raises(ValueError, match="does not fit"):
        index.load_state_dict(state | {"order": state["order"].clamp(max=9)})


class Squared(tn.Distance):
    def components(self, x, y):
        return (y - x).square().sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Squared(2).index(torch.randn(99, 2)), ValueError, "breaks the triangle"),
        (lambda: tn.IQE(2).index(torch.ones(3, 4, 2)), ValueError, r"gallery \[M, 2\]"),
        (lambda: tn.IQE(2).index(torch.ones(0, 2)), ValueError, "at least one row"),
        (lambda: tn.IQE(2).index(torch.ones(3, 5)), ValueError, "in_features=2"),
        (lambda: tn.IQE(2).index(torch.ones(3, 2)).topk(torch.ones(1, 2)), ValueError, "only 3"),
        (lambda: tn.IQE(2).index(torch.ones(3, 2)).topk(torch.ones(2)), ValueError, "single"),
        (lambda: tn.IQE(1).index(torch.ones(3, 1)).topk(torch.eye(1).double()), TypeError, "64"),
        (
            lambda: tn.Index.from_state_dict(tn.IQE(2), nn.Linear(1, 1).state_dict()),
            ValueError,
            "no state",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

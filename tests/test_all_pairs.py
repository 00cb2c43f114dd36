"""Large tables have the gradients of small ones, whatever the head or the caller does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torch_normnets as tn
from tests.heads import DISTANCES, FEATURES
from torch_normnets.all_pairs import blocks, embedded
from torch_normnets.norms import reductions


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", 300)
    monkeypatch.setattr(embedded, "TILE_PAIRS", 150)


in_blocks = pytest.mark.usefixtures("_small_blocks")


class Scaled(tn.Distance):
    def __init__(self, scale):
        super().__init__(3, components=3, definite=True)  # so that near pairs are redone too
        self.scale, self.dropout = scale, nn.Dropout(0)

    def components(self, x, y):
        scale = self.scale() if callable(self.scale) else self.scale
        return self.dropout((y - x).relu()) * scale


@in_blocks
def test_dropout_has_the_gradient_of_the_masks_that_were_drawn():
    head = Scaled(nn.Parameter(torch.ones(3))).double()
    head.dropout.p = 0.5
    x = torch.randn(24, 3).double()
    x[1] = x[0] + 0.01

    def table(x, scale):
        torch.manual_seed(1)
        return head.pairwise(x, x.flip(0) + 1e-3)

    assert torch.autograd.gradcheck(table, (x.requires_grad_(), head.scale), fast_mode=True)
    total, _ = table(x, None).sum(), torch.rand(5)
    state = torch.get_rng_state()
    total.backward()
    assert torch.equal(torch.get_rng_state(), state)


@in_blocks
@pytest.mark.parametrize("kind", ["leaf", "computed", "closure"])
def test_a_tensor_that_is_no_parameter_gets_its_gradient(kind):
    leaf, x = torch.rand(3, requires_grad=True), torch.randn(24, 3)
    scale = leaf if kind == "leaf" else leaf.exp()
    head = Scaled((lambda: scale) if kind == "closure" else scale)
    wanted = [leaf] if kind == "closure" else [leaf, scale]
    expected = torch.autograd.grad(head(x[:, None], x).sum(), wanted, retain_graph=True)
    assert_close(torch.autograd.grad(head.pairwise(x).sum(), wanted), expected)


@in_blocks
def test_threads_add_up_and_never_see_other_parameters():
    head, x = DISTANCES["deep-maxmean"](), torch.randn(16, FEATURES)
    parameters, calls, seen = list(head.parameters()), [], set()
    expected = torch.autograd.grad(4 * head(x[:, None], x).sum(), parameters)
    head.norm.pooling.register_forward_hook(lambda *_: seen.update(map(id, head.parameters())))
    head.norm.weight.register_hook(calls.append)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: head.pairwise(x).sum().backward(), range(4)))
    assert seen == set(map(id, parameters))
    assert len(calls) == 4
    assert_close([p.grad for p in parameters], expected, rtol=1e-4, atol=1e-4)


@in_blocks
@pytest.mark.parametrize("wrapper", [tn.NormDistance, tn.ConcaveDistance])
@pytest.mark.parametrize("change", ["pruned", "parametrized", "hooked"])
def test_a_changed_norm_trains(wrapper, change):
    norm, x = tn.DeepNorm(3, hidden=(4, 4)), torch.randn(14, 3)
    head = wrapper(norm)
    plain = head.pairwise(x)
    if change == "pruned":
        prune.l1_unstructured(norm, "weight", 0.3)
    elif change == "parametrized":
        parametrizations.weight_norm(norm)
    else:
        norm.register_forward_hook(lambda module, args, result: 2 * result)
        assert_close(head.pairwise(x), 2 * plain)
    optimizer, losses = torch.optim.SGD(head.parameters(), 0.05), []
    for _ in range(3):
        expected = torch.autograd.grad(head(x[:, None], x).mean(), list(head.parameters()))
        optimizer.zero_grad()
        losses.append(head.pairwise(x).mean())
        losses[-1].backward()
        assert_close([p.grad for p in head.parameters()], expected)
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.parametrize(
    "name", ["iqe-both", "wide-maxmean", "wide-symmetric", "concave-deep", "mrn"]
)
@pytest.mark.parametrize("numbers", [40, 600, 2**21])
def test_a_vectorized_jacobian_is_the_looped_one(name, numbers, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", numbers)
    monkeypatch.setattr(reductions, "SMALL", 0)
    head, x, y = DISTANCES[name](), *torch.randn(2, 4, FEATURES)
    y[0] = x[1] + 0.01
    for call in (head, head.pairwise):
        expected = jacobian(call, (x, y))
        for strategy in ("reverse-mode", "forward-mode"):
            found = jacobian(call, (x, y), vectorize=True, strategy=strategy)
            assert_close(found, expected, rtol=1e-4, atol=1e-4)

"""Selection and projection in plain loops."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from torch_normnets import LagrangeConstraint, constrain
from torch_normnets.constraints import (
    Ball,
    Box,
    ConstraintSet,
    Orthogonal,
    Simplex,
    Sparse,
    SpectralBall,
    Sphere,
)
from torch_normnets.constraints.weights.selection import Selection


def projected(model, onto, **options):
    """A copy of the model after one step that only projects."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    constrain(model, optimizer, onto, **options)
    optimizer.step()
    return model


class Conv1D(nn.Module):
    """As in Hugging Face's GPT-2."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))

    def forward(self, x):
        return x @ self.weight


def incoming(layer, x):
    """Each output channel's weights, found by asking autograd which entries it depends on."""
    output = layer(x)[0]
    output = output.flatten(1).sum(1) if output.ndim > 1 else output
    masks = [torch.autograd.grad(unit, layer.weight, retain_graph=True)[0] != 0 for unit in output]
    return torch.stack([layer.weight.detach()[mask] for mask in masks])


LAYERS = {
    "linear": (lambda: nn.Linear(7, 3), (7,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 2, groups=2), (4, 5)),
    "conv2d": (lambda: nn.Conv2d(3, 4, 2), (3, 4, 4)),
    "channels-last": (lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), (3, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose1d(3, 5, 2), (3, 4)),
    "transposed-groups": (lambda: nn.ConvTranspose2d(4, 6, 2, groups=2), (4, 3, 3)),
    "transposed-depthwise": (lambda: nn.ConvTranspose2d(4, 4, 2, groups=4), (4, 3, 3)),
    "gpt-2": (lambda: Conv1D(3, 7), (7,)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "onto",
    [
        Ball(0.5),
        Ball(1.0, p=1),
        Sphere(2.0),
        Simplex(),
        SpectralBall(0.5),
        Orthogonal(),
        Box(0, 0.1),
    ],
    ids=repr,
)
def test_the_limit_is_on_each_units_incoming_weights(name, onto, device):
    make, shape = LAYERS[name]
    layer, x = make().to(device), torch.rand(1, *shape, device=device) + 1
    assert_close(incoming(projected(layer, onto), x), onto.project(incoming(layer, x)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        lambda: nn.GRUCell(3, 4),
        lambda: nn.MultiheadAttention(4, 2),
        lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=5),
        lambda: nn.Embedding(5, 3),
        lambda: nn.LazyLinear(3),
    ],
)
def test_layers_whose_units_are_rows(layer):
    model = layer()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    constrain(model, optimizer, Sphere(2.0))
    if isinstance(model, nn.LazyLinear):
        model(torch.ones(4))
    before = copy.deepcopy(model.state_dict())
    optimizer.step()
    for name, value in model.state_dict().items():
        expected = 2 * nn.functional.normalize(before[name]) if "weight" in name else before[name]
        assert_close(value, expected)


@pytest.mark.parametrize("onto", [Ball(1.0), Ball(1.0, p=1), Sphere(5.0), Simplex()], ids=repr)
@pytest.mark.parametrize("per", ["tensor", "global"])
def test_larger_groups(onto, per):
    model = nn.Sequential(nn.Linear(3, 4), nn.ConvTranspose1d(4, 4, 2, groups=2), Conv1D(2, 3))
    before, after = (
        [layer.weight.detach().flatten() for layer in m]
        for m in (model, projected(model, onto, per=per))
    )
    if per == "global":
        before, after = [torch.cat(before)], [torch.cat(after)]
    assert_close(after, [onto.project(vector) for vector in before])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [0.02, 1.0])
@pytest.mark.parametrize("dim", [0, 1])
def test_large_tensors_with_few_or_all_units_too_long(share, dim, dtype):
    model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600)).to(dtype)
    long = torch.rand(600) < share
    model[1].weight.data.movedim(dim, 0)[long] *= 5
    before, after = (
        m[1].weight.movedim(dim, 0) for m in (model, projected(model, Ball(1.0), dim=dim))
    )
    assert torch.equal(after[~long], before[~long])
    lengths = after[long].double().norm(dim=1)
    low, high = (1 - 1e-6, 1 + 1e-6) if dtype == torch.float32 else (0.99, 1)
    assert low <= lengths.min() <= lengths.max() <= high


@pytest.mark.parametrize("onto", [Sphere(1.0), Ball(0.5, p=1), Box(-0.1, 0.1)], ids=repr)
@pytest.mark.parametrize(("per", "dim"), [("unit", 0), ("unit", 1), ("tensor", 0), ("global", 0)])
def test_large_tensors_go_in_chunks_only_where_units_are_independent(onto, per, dim, monkeypatch):
    monkeypatch.setattr("torch_normnets.constraints.weights.precision.CHUNK", 5)
    layer = nn.Linear(7, 9)
    rows = layer.weight.detach().movedim(dim, 0)
    expected = onto.project(rows if per == "unit" else rows.flatten()).view(rows.shape)
    assert_close(projected(layer, onto, per=per, dim=dim).weight.movedim(dim, 0), expected)


def test_steps_with_many_few_and_no_long_units_in_any_order():
    images = nn.Conv2d(40, 60, 3).to(memory_format=torch.channels_last)
    by_row = [nn.Linear(200, 200), nn.Linear(5, 9), nn.Linear(70, 3), images]
    model = nn.Sequential(*by_row, Conv1D(150, 150), nn.ConvTranspose1d(90, 70, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    constrain(model, optimizer, Ball(1.0))
    units = [layer.weight.data for layer in by_row]
    units += [layer.weight.data.transpose(0, 1) for layer in model[4:]]
    for share in (1, 1, 0.1, 0.1, 0, 1, 0):
        for rows in units:
            lengths = torch.where(torch.rand(len(rows), 1) < share, 3, 0.5)
            rows.copy_((nn.functional.normalize(rows.flatten(1)) * lengths).view(rows.shape))
        expected = [rows.renorm(2, 0, 1.0) for rows in units]
        optimizer.step()
        assert_close(units, expected)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        self.table = nn.Parameter(torch.randn(3, 4))
        self.out = nn.Linear(4, 5)
        self.out.weight = self.embed.weight


LINEARS = ["encoder.0.weight", "encoder.2.weight"]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (None, ["embed.weight", *LINEARS]),
        ("encoder.*", LINEARS),
        ("encoder", LINEARS),
        ("enc*", LINEARS),
        ("encoder.*.weight", LINEARS),
        ("encoder.1.weight", ["encoder.1.weight"]),
        ("encoder.*.bias", ["encoder.0.bias", "encoder.1.bias", "encoder.2.bias"]),
        (["out.*", "embed.*", "table"], ["table", "embed.weight"]),
        (lambda name, parameter: parameter.shape == (5,), ["out.bias"]),
    ],
)
def test_selection(params, expected):
    weights = Selection("test", params, per="tensor").apply(Net())
    assert [weight.name for weight in weights] == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"params": "encodr.*"}, ValueError, r'matched no parameter\. Did you mean "encoder\.\*"'),
        ({"params": ["encoder.*", "decoder"]}, ValueError, 'params="decoder"'),
        ({"params": "encoder.1.*"}, ValueError, r"own names.*encoder\.1\.weight"),
        ({"params": []}, ValueError, "matched no parameter"),
        ({"params": lambda name, parameter: False}, ValueError, "The model has: table"),
        ({"params": [torch.ones(1)]}, TypeError, "glob"),
        ({"params": "table"}, ValueError, "Pass dim="),
        ({"dim": 2}, ValueError, "dim=2, but embed.weight has 2 axes"),
        ({"per": "row"}, ValueError, "per must be one of"),
        ({"onto": Sparse(2), "tangent": True}, ValueError, "neither convex nor smooth"),
        ({"tangent": "no"}, TypeError, "True, False or None"),
        ({"onto": Box([0, 0, 0], 1), "params": "embed"}, ValueError, "not broadcast to embed"),
        ({"onto": 3.0}, TypeError, r"Ball\(3.0\)"),
        ({"onto": Orthogonal(), "per": "global"}, ValueError, "matrices"),
        ({"onto": Orthogonal(), "params": "out.bias"}, ValueError, "out.bias is not one"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        projected(Net(), **{"onto": Ball(1.0), **options})


def test_an_optimizer_that_holds_none_of_the_selection_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="would do nothing"):
        constrain(model, torch.optim.SGD([model.table], lr=1), Ball(1.0))


@pytest.mark.filterwarnings("ignore:constrain leaves out table")
def test_frozen_weights_are_left_alone_unless_named():
    model = Net()
    model.embed.requires_grad_(False)
    assert torch.equal(projected(model, Ball(0.1)).embed.weight, model.embed.weight)
    named = projected(model, Ball(0.1), params=["embed.weight", "encoder.*"])
    assert_close(named.embed.weight.norm(dim=1), torch.full((5,), 0.1))


def test_layers_added_later_are_constrained_and_remove_ends_it():
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with constrain(model, optimizer, Ball(0.1)):
        optimizer.step()
        optimizer.add_param_group({"params": model.append(nn.Linear(4, 2))[1].parameters()})
        model.double()
        optimizer.step()
    assert_close(model[1].weight.norm(dim=1), torch.full((2,), 0.1).double())
    model[1].weight.data.fill_(1)
    optimizer.step()
    assert (model[1].weight == 1).all()


def test_a_zero_column_of_a_decoder_gets_unit_length():
    decoder = nn.Linear(6, 4)
    decoder.weight.data[:, 2] = 0
    assert_close(projected(decoder, Sphere(1.0), dim=1).weight.norm(dim=0), torch.ones(6))


def test_a_padding_row_stays_zero():
    lengths = projected(nn.Embedding(3, 4, padding_idx=1), Sphere(1.0)).weight.norm(dim=1)
    assert_close(lengths, torch.tensor([1.0, 0.0, 1.0]))


def test_pruned_weights_are_refused_by_sets_that_would_fill_them():
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    with pytest.raises(ValueError, match="undo the pruning"):
        constrain(layer, torch.optim.SGD(layer.parameters(), lr=0), Simplex())


class Counting(ConstraintSet):
    rows = 0

    def project(self, x):
        self.rows += len(x)
        return Ball(1.0).project(x)


@pytest.mark.parametrize(
    ("make", "by_row"),
    [
        (lambda p: torch.optim.SparseAdam(list(p), lr=1), True),
        (lambda p: torch.optim.SGD(p, lr=1, momentum=0.9), False),  # it moves rows seen earlier
    ],
)
def test_sparse_embeddings_cost_what_they_touch(make, by_row):
    table, onto = nn.Embedding(1000, 4, sparse=True), Counting()
    optimizer = make(table.parameters())
    constrain(table, optimizer, onto)
    onto.rows = 0
    for rows in ([1, 2, 2], [5, 1], [7]):
        optimizer.zero_grad()
        table(torch.tensor(rows)).sum().backward()
        optimizer.step()
        assert table.weight.norm(dim=1).max() <= 1 + 1e-6
    assert onto.rows == (3 + 2 + 1 if by_row else 3000)


@pytest.mark.parametrize("with_closure", [False, True])
def test_tangent_removes_the_radial_gradient(with_closure):
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0.0]])
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    constrain(layer, optimizer, Sphere(1.0), tangent=True)

    def closure():
        layer(torch.tensor([5.0, -1.0])).backward()

    optimizer.step(closure if with_closure else closure())
    assert_close(layer.weight, torch.full((1, 2), math.sqrt(0.5)))


def test_a_compiled_step_projects_and_moves_multipliers():
    def run(wrap):
        torch.manual_seed(0)
        layer, constraint = nn.Linear(200, 200), LagrangeConstraint(max_value=0.01)
        layer.weight.data[:3] *= 5
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        constrain(layer, optimizer, Ball(1.0))
        step = wrap(lambda: (optimizer.step(), constraint.step()))
        for x in torch.randn(3, 200):
            optimizer.zero_grad()
            (layer(x).mean() + constraint(layer(x).square().mean())).backward()
            step()
        return layer.weight, constraint.multiplier

    torch.compiler.reset()
    assert_close(run(partial(torch.compile, backend="aot_eager")), run(lambda step: step))


def test_fabric():
    fabric, net = Fabric(accelerator="cpu", precision="bf16-mixed"), Net()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=1))
    constrain(model, optimizer, Ball(0.1), params="encoder.*")
    fabric.backward(net.encoder(torch.randn(3, 4)).sum())
    optimizer.step()
    assert_close(net.encoder[2].weight.norm(dim=1), torch.full((4,), 0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("per", ["unit", "tensor", "global"])
@pytest.mark.parametrize("name", ["linear", "conv2d", "transposed-groups", "gpt-2"])
def test_bounds_broadcast_against_the_weight_as_it_is_stored(name, per, dtype, monkeypatch):
    monkeypatch.setattr("torch_normnets.constraints.weights.precision.CHUNK", 2)
    layer = LAYERS[name][0]().to(dtype)
    low = -0.1 * torch.rand(layer.weight.shape[-1]).double()
    high = 0.1 * torch.rand(*layer.weight.shape[:-1], 1).double()
    found = projected(layer, Box(low.tolist(), high), per=per).weight.double()
    rounding = 1e-3 if dtype == torch.bfloat16 else 1e-8
    assert_close(found, layer.weight.double().clamp(low, high), rtol=0, atol=rounding)
    assert_close(found, found.clamp(low, high), rtol=0, atol=1e-8)


def test_bounds_for_each_row_of_a_sparse_embedding_and_assigned_ones():
    table, box = nn.Embedding(4, 2, sparse=True), Box(-5, [[1], [2], [3], [4]])
    optimizer = torch.optim.SGD(table.parameters(), lr=100)
    constrain(table, optimizer, box)
    for rows in ([3, 2, 1, 0], [1, 2]):
        optimizer.zero_grad()
        (-table(torch.tensor(rows)).sum()).backward()
        optimizer.step()
        assert table.weight[:, 0].tolist() == [1, 2, 3, 4]
    box.high = 0.5
    assert box.project(table.weight).max() == 0.5

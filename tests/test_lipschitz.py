"""`Lipschitz` against the SVD of each layer's full matrix."""

import copy
import math
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from tests.training import Recorder, Regression, batches, trainer
from torch_normnets.callbacks import Lipschitz, MaxNorm

LAYERS = {
    "linear": (partial(nn.Linear, 7, 5), (7,)),
    "wide linear": (partial(nn.Linear, 190, 170), (190,)),
    "1d": (partial(nn.Conv1d, 3, 4, 5, padding=2), (3, 32)),
    "1d strided": (partial(nn.Conv1d, 2, 5, 7, stride=3), (2, 64)),
    "1d dilated and strided": (partial(nn.Conv1d, 2, 3, 4, stride=4, dilation=6), (2, 150)),
    "1d coprime": (partial(nn.Conv1d, 2, 3, 5, stride=3, dilation=2), (2, 90)),
    "1d circular": (partial(nn.Conv1d, 2, 2, 3, padding=1, padding_mode="circular"), (2, 17)),
    "1d many channels": (partial(nn.Conv1d, 20, 24, 3, padding=1), (20, 16)),
    "1d depthwise transposed": (partial(nn.ConvTranspose1d, 3, 6, 4, 2, groups=3), (3, 24)),
    "2d": (partial(nn.Conv2d, 2, 3, 3, padding="same"), (2, 14, 14)),
    "2d grouped": (partial(nn.Conv2d, 4, 6, (3, 2), (2, 1), 1, groups=2), (4, 14, 8)),
    "2d pointwise": (partial(nn.Conv2d, 4, 6, 1, stride=2), (4, 5, 5)),
    "2d patches": (partial(nn.Conv2d, 2, 6, 3, stride=3), (2, 7, 7)),
    "2d transposed": (partial(nn.ConvTranspose2d, 4, 2, 3, 2, 1, 1, groups=2), (4, 9, 9)),
    "3d": (partial(nn.Conv3d, 1, 2, (2, 3, 2), padding=1), (1, 7, 7, 7)),
    "3d transposed": (partial(nn.ConvTranspose3d, 2, 1, 3, (2, 1, 2)), (2, 5, 6, 5)),
}


@torch.no_grad()
def gain(layer, shape):
    """The largest singular value of the layer's response to every one-hot input."""
    layer, size = copy.deepcopy(layer).cpu().double(), math.prod(shape)
    inputs = torch.eye(size + 1, size, dtype=torch.float64).view(-1, *shape)
    outputs = layer(inputs).flatten(1)
    return top(outputs[:-1] - outputs[-1])


def top(matrix):
    return torch.linalg.matrix_norm(matrix.detach().cpu().double(), 2).item()


def stretch(layer, shape, optimizer):
    x = torch.randn(8, *shape).to(layer.weight)
    optimizer.zero_grad()
    (-layer(x).square().mean()).backward()
    optimizer.step()


@pytest.mark.parametrize("name", LAYERS)
def test_the_limit_holds_after_every_step_and_binds(name, device):
    make, shape = LAYERS[name]
    layer = make(device=device)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    with Lipschitz(0.5).attach(layer, optimizer) as handle:
        assert gain(layer, shape) < 0.505
        for _ in range(3):
            stretch(layer, shape, optimizer)
            assert gain(layer, shape) < 0.505
        true = gain(layer, shape)
        assert 0.4 < true < 1.005 * handle.curves()["gain/weight"] < 0.505


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_inside_is_left_bit_for_bit_and_its_gain_is_logged(name):
    make, shape = LAYERS[name]
    layer = make()
    before, true = layer.weight.clone(), gain(layer, shape)
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    with Lipschitz(1.3 * true).attach(layer, optimizer) as handle:
        stretch(layer, shape, optimizer)
        assert 0.995 * true < handle.curves()["gain/weight"] < 1.25 * true
    assert torch.equal(layer.weight, before)


def test_a_peak_between_the_frequencies_that_are_looked_at():
    for peak in torch.linspace(0, math.pi, 23):
        layer = nn.Conv2d(2, 1, 3, bias=False)
        phases = peak * (torch.arange(3)[:, None] + 0.6 * torch.arange(3))
        ends = torch.tensor([1.0, 0, 1])  # taps at the ends alone give the sharpest peak
        layer.weight.data = (torch.stack([phases.cos(), phases.sin()]) * ends[:, None] * ends)[None]
        Lipschitz(1.0).attach(layer, torch.optim.SGD(layer.parameters(), 0))
        response = torch.fft.fft2(layer.weight[0].detach(), s=(200, 200)).norm(dim=0)
        assert 0.9 < response.max() <= 1


@pytest.mark.parametrize(("size", "threads"), [(20, 1), (300, 1), (300, 4)])
def test_only_the_values_that_are_too_large_change(size, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    left, right = (torch.linalg.qr(torch.randn(size, size)).Q for _ in range(2))
    values = torch.cat([torch.tensor([3.0, 2.0, 2.0]), torch.linspace(0.8, 0.1, size - 3)])
    layer = nn.Linear(size, size)
    layer.weight.data = (left * values) @ right
    Lipschitz(1.0).attach(layer, torch.optim.SGD(layer.parameters(), 0))
    assert_close(torch.linalg.svdvals(layer.weight), values.clamp(max=1), rtol=0.01, atol=0)


@pytest.mark.parametrize("scale", [0, 1e-8, 0.9, 1.1, 1e4])
@pytest.mark.parametrize("start", [torch.eye(200), torch.ones(200, 200) / 200])
def test_equal_singular_values_at_any_scale(start, scale):
    layer = nn.Linear(200, 200)
    layer.weight.data = scale * start
    with Lipschitz(1.0).attach(layer, torch.optim.SGD(layer.parameters(), 0)) as handle:
        assert handle.curves()["gain/weight"] == pytest.approx(min(scale, 1), rel=0.01, abs=0)
    assert top(layer.weight) == pytest.approx(min(scale, 1), rel=0.01, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_wide_layer_while_hundreds_of_values_crowd_the_limit(dtype):
    layer = nn.Linear(256, 256, dtype=dtype)
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    Lipschitz(0.7).attach(layer, optimizer)
    for _ in range(25):
        stretch(layer, (256,), optimizer)
        assert 0.69 < top(layer.weight) < 0.707


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(300, 8), (6, 40)])
def test_an_embedding_keeps_its_padding_row(shape, sparse):
    table = nn.Embedding(*shape, padding_idx=2, sparse=sparse)
    optimizer = torch.optim.SGD(table.parameters(), 1)
    Lipschitz(2.0).attach(table, optimizer)
    (-table(torch.arange(6)).square().sum()).backward()
    optimizer.step()
    assert top(table.weight) == pytest.approx(2, rel=0.01)
    assert not table.weight[2].any()


@pytest.mark.parametrize("name", ["wide linear", "2d grouped"])
def test_pruned_layers_are_limited_as_they_are_used(name):
    make, shape = LAYERS[name]
    layer = prune.random_unstructured(make(), "weight", 0.5)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    Lipschitz(0.5).attach(layer, optimizer)
    stretch(layer, shape, optimizer)
    assert 0.4 < gain(prune.remove(layer, "weight"), shape) < 0.505


def test_blocks_relative_and_center():
    layer = nn.Linear(6, 9)
    layer.weight.data *= torch.tensor([1.0, 2, 4]).repeat_interleave(3)[:, None]
    first = layer.weight.detach().clone()
    optimizer = torch.optim.Adam(layer.parameters(), 0.5)
    with Lipschitz(0.1, relative=True, center="initial", blocks=3).attach(
        layer, optimizer
    ) as limit:
        stretch(layer, (6,), optimizer)
        assert limit.curves()["relative_gain_max/weight"] == pytest.approx(0.1, rel=0.01)
    for now, then in zip(layer.weight.chunk(3), first.chunk(3), strict=True):
        assert top(now - then) == pytest.approx(0.1 * top(then), rel=0.01)


def test_a_language_model():
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    Lipschitz(0.05).attach(model, torch.optim.SGD(model.parameters(), 0))
    found = [top(x) for x in model.parameters() if x.ndim == 2]
    assert found == pytest.approx([0.05] * 6, rel=0.01)


def test_in_a_trainer_beside_another_limit_and_with_a_schedule():
    class Scheduled(Regression):
        def on_train_epoch_start(self):
            limit.max_value = 1.0 / (1 + self.current_epoch)

    model, limit, logger = Scheduled(), Lipschitz(1.0), Recorder()
    trainer(limit, MaxNorm(0.4), max_epochs=2, logger=logger).fit(model, batches())
    assert logger.last("Lipschitz/gain/last.weight") == pytest.approx(top(model.last.weight))
    assert 0.4 < top(model.last.weight) < 0.505
    assert model.last.weight.norm(dim=1).max() < 0.4001


class Scaled(nn.Embedding):
    def forward(self, x):
        return 8 * super().forward(x)


def tied():
    first, second = nn.Conv1d(2, 2, 4), nn.Conv1d(2, 2, 4, stride=2)
    second.weight = first.weight
    return nn.Sequential(first, second)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.LSTM(3, 3), "not a linear map"),
        (lambda: nn.MultiheadAttention(4, 2), "not a linear map"),
        (lambda: nn.Bilinear(2, 2, 2), "not a linear map"),
        (lambda: nn.EmbeddingBag(4, 2, mode="max"), "not a linear map"),
        (lambda: nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), "repeats inputs"),
        (lambda: nn.Conv1d(1, 1, 3, padding=2, padding_mode="circular"), "repeats inputs"),
        (lambda: nn.Conv1d(1, 1, 3, 2, padding=1, padding_mode="circular"), "repeats inputs"),
        (lambda: nn.Conv3d(32, 32, 31, device="meta"), "GB"),
        (lambda: Scaled(4, 2), "forward of its own"),
        (tied, "different ways"),
    ],
)
def test_layers_that_it_cannot_bound_are_refused_by_name(make, reason):
    model = nn.ModuleDict({"fine": nn.Linear(2, 2), "odd": make()})
    before = model.fine.weight.clone()
    with pytest.raises(ValueError, match=rf"gain of odd\..*{reason}"):
        Lipschitz(0.01).attach(model, torch.optim.SGD(model.parameters(), 0))
    assert torch.equal(model.fine.weight, before)


def test_a_subclass_is_taken_if_it_is_named_in_full():
    table = Scaled(4, 2)
    Lipschitz(0.1, params="weight").attach(table, torch.optim.SGD(table.parameters(), 0))
    assert top(table.weight) < 0.101


@pytest.mark.parametrize("name", ["linear", "wide linear", "2d"])
@pytest.mark.parametrize("limit", [0.003, 0.05])
def test_a_small_distance_in_half_precision(name, limit):
    make, shape = LAYERS[name]
    layer = make(bias=False, dtype=torch.bfloat16)
    first, optimizer = layer.weight.detach().double(), torch.optim.Adam(layer.parameters(), 0.02)
    Lipschitz(limit, center="initial").attach(layer, optimizer)
    change = make(bias=False, dtype=torch.float64)
    for _ in range(5):
        stretch(layer, shape, optimizer)
        change.weight.data = layer.weight.detach().double() - first
        assert 0.3 * limit < gain(change, shape) < 1.01 * limit


@pytest.mark.parametrize("name", ["linear", "wide linear", "2d"])
@pytest.mark.parametrize("size", [1e6, 1e19, 1e30])
def test_a_huge_step(name, size):
    make, shape = LAYERS[name]
    layer = make(bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), size)
    Lipschitz(1.0).attach(layer, optimizer)
    stretch(layer, shape, optimizer)
    assert 0.7 < gain(layer, shape) < 1.01


def test_one_value_just_above_a_flat_spectrum_is_found_at_every_step():
    layer, values = nn.Linear(512, 512), torch.linspace(0.995, 0, 512)
    optimizer, values[0] = torch.optim.SGD(layer.parameters(), 0), 1.012
    Lipschitz(1.0).attach(layer, optimizer)
    for _ in range(100):
        layer.weight.data, layer.bias.grad = torch.diag(values), torch.zeros(512)
        optimizer.step()
        assert layer.weight[0].norm() < 1.01


@pytest.mark.parametrize("name", ["wide linear", "1d many channels", "2d"])
def test_a_layer_trains_freely_until_it_nears_its_limit_and_never_passes_it(name):
    make, shape = LAYERS[name]
    layer = make()
    free, limit = copy.deepcopy(layer), 3 * gain(layer, shape)
    optimizers = [
        torch.optim.Adam(x.parameters(), 0.5 / len(x.weight[0].flatten())) for x in (layer, free)
    ]
    Lipschitz(limit).attach(layer, optimizers[0])
    for step in range(400):
        for x, optimizer in zip((layer, free), optimizers, strict=True):
            torch.manual_seed(step)
            stretch(x, shape, optimizer)
        if step % 8 == 0:
            unlimited = gain(free, shape)
            assert gain(layer, shape) < 1.01 * limit
            assert unlimited > 0.7 * limit or torch.equal(layer.weight, free.weight)
            if unlimited > 1.3 * limit:
                return
    pytest.fail("the limit never bound")


def test_a_wide_kernel_holds_at_every_frequency():
    layer = nn.Conv2d(96, 96, 3)
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    Lipschitz(0.7).attach(layer, optimizer)
    for _ in range(3):
        stretch(layer, (96, 4, 4), optimizer)
    transform = torch.fft.rfft2(layer.weight.detach(), s=(16, 16)).permute(2, 3, 0, 1)
    assert 0.6 < torch.linalg.matrix_norm(transform, 2).max() < 0.707

"""`relative=`, `center=` and `blocks=`, against the same limits written out by hand."""

import copy
import math
import pickle
from functools import partial

import pytest
import scipy.linalg
import torch
from torch import nn
from torch.testing import assert_close

from tests.training import Regression, batches, resuming, trainer
from torch_normnets import constrain
from torch_normnets.callbacks import (
    Lipschitz,
    MaxNorm,
    NormBudget,
    NormPenalty,
    ParameterNormMonitor,
    Projection,
)
from torch_normnets.constraints import (
    Ball,
    Box,
    LowRank,
    NonNegative,
    Orthogonal,
    Rotation,
    Shell,
    Simplex,
    SpectralBall,
    Sphere,
)
from torch_normnets.constraints.weights import groups

BOTH = {"relative": True, "center": "initial"}


def sgd(model, lr=1.0):
    return torch.optim.SGD(model.parameters(), lr)


def jump(model, optimizer, size=1.0):
    """One step, and where it would have led."""
    for x in model.parameters():
        x.grad = size * torch.randn_like(x)
    free = [(x - x.grad).detach() for x in model.parameters()]
    optimizer.step()
    return free


def grouped(weights, per, blocks):
    if per == "global":
        return [torch.cat([x.flatten() for x in weights])]
    return [x.flatten() for w in weights for x in w.chunk(len(w) if per == "unit" else blocks)]


@pytest.mark.parametrize(
    ("onto", "p"),
    [
        (Ball(0.7), 2),
        (Ball(0.7, 1), 1),
        (Ball(0.7, math.inf), math.inf),
        (Shell(2, 3), 2),
        (Box(-0.1, 0.3), math.inf),
        (Simplex(), 1),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    ("per", "blocks"), [("unit", 2), ("tensor", 1), ("tensor", 2), ("global", 2)]
)
@pytest.mark.parametrize(
    ("relative", "center"), [(True, None), (False, "initial"), (True, "initial")]
)
def test_each_set_is_scaled_and_moved(onto, p, per, blocks, relative, center, device):
    model = nn.Sequential(nn.Linear(3, 4, False), nn.Conv1d(4, 6, 2, bias=False)).to(device)
    first = grouped([x.detach().clone() for x in model.parameters()], per, blocks)
    optimizer = sgd(model)
    options = {"per": per, "relative": relative, "center": center, "blocks": blocks}
    constrain(model, optimizer, onto, tangent=False, **options)
    free = grouped(jump(model, optimizer), per, blocks)
    for found, x, start in zip(
        grouped([*model.parameters()], per, blocks), free, first, strict=True
    ):
        scale, origin = start.norm(p) if relative else 1, start if center else 0
        assert_close(found, origin + scale * onto.project((x - origin) / scale))


@pytest.mark.parametrize(
    "onto", [Ball(0.5), Ball(0.5, 1), Box(-0.5, 0.5), SpectralBall(0.5)], ids=repr
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_inside_are_left_bit_for_bit(onto, dtype):
    model = nn.Linear(30, 20, False, dtype=dtype)
    optimizer = sgd(model)
    constrain(model, optimizer, onto, **BOTH)
    assert torch.equal(jump(model, optimizer, 3e-3)[0], model.weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("limit", [0.002, 0.1])
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("kind", [MaxNorm, NormBudget])
def test_half_precision_stays_within_a_small_distance(kind, p, limit, dtype):
    model = nn.Linear(50, 40, False, dtype=dtype)
    first, optimizer = model.weight.detach().double(), sgd(model)
    kind(limit, p=p, per="unit", **BOTH).attach(model, optimizer)
    jump(model, optimizer)
    moved = (model.weight.double() - first).norm(p, 1) / first.norm(p, 1)
    assert limit - 0.01 < moved.min() <= moved.max() <= limit


def test_a_large_weight_is_projected_in_parts():
    model = nn.Linear(1100, 1000, False)
    first, optimizer = model.weight.detach().clone(), sgd(model)
    constrain(model, optimizer, Ball(0.1, 1), **BOTH)
    jump(model, optimizer)
    assert_close((model.weight - first).norm(1, 1), 0.1 * first.norm(1, 1))


def test_a_sparse_embedding_and_its_padding_row():
    table = nn.Embedding(9, 4, padding_idx=0, sparse=True)
    first, optimizer = table.weight.detach().clone(), sgd(table)
    constrain(table, optimizer, Ball(0.1), **BOTH)
    for rows in ([0, 3, 3], [5]):
        optimizer.zero_grad()
        table(torch.tensor(rows)).sum().backward()
        optimizer.step()
    touched = torch.tensor([0, 0, 0, 1, 0, 1, 0, 0, 0])
    assert_close((table.weight - first).norm(dim=1), 0.1 * first.norm(dim=1) * touched)


def test_each_gate_of_an_lstm_is_a_matrix_and_each_part_of_its_bias_a_vector():
    lstm = nn.LSTM(3, 5)
    optimizer = sgd(lstm)
    constrain(lstm, optimizer, Orthogonal(), params="weight_hh_l0", blocks=4, tangent=False)
    constrain(lstm, optimizer, Sphere(2.0), params="bias_ih_l0", blocks=4)
    free = jump(lstm, optimizer)[1]
    for gate, x in zip(lstm.weight_hh_l0.chunk(4), free.chunk(4), strict=True):
        assert_close(gate, torch.from_numpy(scipy.linalg.polar(x)[0]))
    assert_close(lstm.bias_ih_l0.view(4, 5).norm(dim=1), torch.full((4,), 2.0))


class TinyExperts(nn.Module):
    is_transposed = True

    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(3, 5, 4))


@pytest.mark.parametrize("p", [1, 2])
def test_blocks_of_stacked_experts(p):
    model = TinyExperts()
    with Projection(Ball(1.0, p), per="tensor", blocks=2).attach(model, sgd(model)):
        blocks = model.gate_up.chunk(2, 2)
        assert_close(torch.stack([x.flatten(1).norm(p, 1) for x in blocks]), torch.ones(2, 3))
    model = TinyExperts()
    first = torch.linalg.matrix_norm(model.gate_up.unflatten(2, (2, 2)).transpose(1, 2), 2)
    Projection(SpectralBall(0.5), relative=True, blocks=2).attach(model, sgd(model))
    now = torch.linalg.matrix_norm(model.gate_up.unflatten(2, (2, 2)).transpose(1, 2), 2)
    assert_close(now, first / 2)


@pytest.mark.parametrize(
    ("make", "p"),
    [
        (partial(MaxNorm, 0.5), 2),
        (partial(MaxNorm, 0.5, p=1), 1),
        (partial(Projection, Sphere(0.5)), 2),
        (partial(NormBudget, 0.5), 2),
    ],
)
@pytest.mark.parametrize("relative", [False, True])
def test_each_expert_is_a_tensor(make, p, relative):
    model = nn.ModuleList([TinyExperts(), nn.ConvTranspose1d(3, 3, 9, groups=3, bias=False)])
    model[0].gate_up.data *= torch.tensor([1.0, 2, 4])[:, None, None]

    def norms():
        return torch.stack([x.norm(p) for x in (*model[0].gate_up, model[1].weight)])

    first, optimizer = norms(), sgd(model, 0)
    make(per="tensor", relative=relative).attach(model, optimizer, steps=1)
    jump(model, optimizer, 0)
    assert_close(norms(), 0.5 * first if relative else torch.full((4,), 0.5))


@pytest.mark.parametrize("lr", ["auto", 0.5])
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("decay", [0, 0.3])
def test_a_budget_around_the_start_reaches_the_optimum_under_adam(lr, power, decay, monkeypatch):
    """J = Σ hᵢ (wᵢ − tᵢ)² / 2, whose optimum under a multiplier has a closed form."""
    monkeypatch.setattr(groups, "_LARGE_BYTES", 0 if decay else math.inf)
    model = nn.Linear(3, 1, False).double()
    model.weight.data = first = torch.tensor([[3.0, 0, -4]]).double()
    first, target, h = first.clone(), torch.tensor([[5.0, 2, -1]]), torch.tensor([0.2, 1, 2])
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=decay)
    budget = NormBudget(0.3**power, power=power, lr=lr, **BOTH)
    budget.attach(model, optimizer)
    for _ in range(700 if lr == "auto" else 2500):
        model.weight.grad = (h * (model.weight - target)).detach()
        optimizer.step()
        assert lr != "auto" or (model.weight - first).norm() < 1.5 + 1e-9
    slope = budget.multiplier * power * 0.3 ** (power - 2) / 25
    best = (h * target + slope * first) / (h + decay + slope)
    assert_close(model.weight, best, rtol=0, atol=0.01)
    assert (best - first).norm() == pytest.approx(1.5, rel=0.01)


def test_an_l1_budget_around_the_start_changes_few_weights():
    model = nn.Linear(20, 1, False)
    first, optimizer = model.weight.detach().clone(), torch.optim.Adam(model.parameters(), 0.01)
    wish = torch.tensor([3.0, -2.5] + [0.3] * 18)
    NormBudget(1.5, p=1, center="initial").attach(model, optimizer)
    for _ in range(600):
        model.weight.grad = (model.weight - first - wish).detach()
        optimizer.step()
    moved = (model.weight - first)[0]
    assert_close(moved[:2], torch.tensor([1.0, -0.5]), rtol=0, atol=0.02)
    assert not moved[2:].any()


def test_limits_around_different_points_both_hold():
    model = nn.Linear(6, 4, False)
    first, optimizer = model.weight.detach().clone(), sgd(model)
    NormBudget(0.3, per="unit", **BOTH).attach(model, optimizer)
    MaxNorm(0.9, relative=True).attach(model, optimizer)
    for _ in range(5):
        jump(model, optimizer)
        assert ((model.weight - first).norm(dim=1) < 0.3001 * first.norm(dim=1)).all()
        assert (model.weight.norm(dim=1) < 0.9001 * first.norm(dim=1)).all()


class LoadsLate(Regression):
    def validation_step(self, batch, batch_idx):
        pass

    def on_train_start(self):
        self.last.weight.data.fill_(1.0)


def test_weights_that_are_loaded_in_a_hook_are_the_start():
    model, limit = LoadsLate(), MaxNorm(0.5, relative=True)
    trainer(limit, max_steps=1, num_sanity_val_steps=1).fit(model, batches(), batches(1))
    first = limit.state_dict()["first_norms"]
    assert_close(first["last.weight"], torch.full((2,), 6**0.5))
    assert_close(first["first.weight"], Regression().first.weight.norm(dim=1))


def test_frozen_layers_are_copied_only_once_they_train():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    first, optimizer = model[0].weight.detach().clone(), sgd(model)
    model[0].requires_grad_(False)
    handle = MaxNorm(0.1, center="initial").attach(model, optimizer)
    assert [*handle.state_dict()["rule"]["centers"]] == ["1.weight"]
    model[0].requires_grad_(True)
    jump(model, optimizer)
    assert_close((model[0].weight - first).norm(dim=1), torch.full((3,), 0.1))


MAKERS = [
    lambda limit: MaxNorm(limit, **BOTH),
    lambda limit: Projection(Box(-limit, limit), per="tensor", **BOTH),
    lambda limit: NormBudget(limit, per="tensor", **BOTH),
    lambda limit: NormPenalty(limit, **BOTH),
    lambda limit: Lipschitz(limit, **BOTH),
]


@pytest.mark.parametrize("make", MAKERS)
def test_the_start_outlives_a_new_limit_a_copy_and_a_plain_loop(make):
    model, callback = Regression(), make(0.1)
    fitter = trainer(callback, max_epochs=1)
    fitter.fit(model, batches())
    fitter.save_checkpoint("one.ckpt")
    resumed, attached = make(0.2), make(0.2)
    trainer(resumed, max_epochs=2).fit(Regression(), batches(), **resuming("one.ckpt"))
    twin, twin_model = pickle.loads(pickle.dumps((callback, model)))
    trainer(twin, max_epochs=1).fit(twin_model, batches())
    other = copy.deepcopy(model)
    with attached.attach(other, optimizer := sgd(other)) as handle:
        handle.load_state_dict({"steps": 7, "rule": callback.state_dict()})
        jump(other, optimizer, 1e-3)
    for later in (resumed, twin, attached):
        assert_close(later.state_dict()["centers"]["last.weight"], Regression().last.weight)
    with pytest.raises(ValueError, match="another model"):
        trainer(callback, max_epochs=1).fit(Regression(), batches())


@pytest.mark.parametrize("loads_weights_first", [True, False])
@pytest.mark.parametrize("make", [MaxNorm, Lipschitz, NormBudget])
def test_a_plain_loop_resumes_under_a_limit_that_excludes_the_start(make, loads_weights_first):
    def run(saved=None):
        model = nn.Linear(180, 170)
        if saved and loads_weights_first:
            model.load_state_dict(saved[0])
        handle = make(0.5, relative=True).attach(model, optimizer := sgd(model))
        if saved and not loads_weights_first:
            model.load_state_dict(saved[0])
        handle.load_state_dict(saved[1]) if saved else jump(model, optimizer, 0.01)
        saved = copy.deepcopy((model.state_dict(), handle.state_dict()))
        torch.manual_seed(1)
        jump(model, optimizer, 0.01)
        return saved, model.weight

    saved, unbroken = run()
    assert torch.equal(run(saved)[1], unbroken)


def test_resuming_from_a_checkpoint_without_the_callback_starts_there():
    model, fitter = Regression(), trainer(max_epochs=1)
    fitter.fit(model, batches())
    fitter.save_checkpoint("pretrained.ckpt")
    tuned, fitter = Regression(), trainer(MaxNorm(0.01, center="initial"), max_epochs=2)
    fitter.fit(tuned, batches(), **resuming("pretrained.ckpt"))
    assert_close((tuned.last.weight - model.last.weight).norm(dim=1), torch.full((2,), 0.01))


def test_callbacks_without_a_state_may_look_alike():
    twins = [MaxNorm(0.1, params=lambda _, x, n=n: x.numel() == n) for n in (30, 12)]
    trainer(*twins, max_steps=1).fit(model := Regression(), batches())
    assert max(x.weight.norm(dim=1).max() for x in (model.first, model.last)) < 0.1001


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MaxNorm(2.0, relative=True), r"unit 1 of last\.weight is 0"),
        (lambda: Lipschitz(2.0, relative=True, blocks=2), r"block 1 of last\.weight is 0"),
        (lambda: MaxNorm(2.0, blocks=3), r"blocks=3 does not divide the 2 units of last\.weight"),
        (lambda: MaxNorm(2.0, center="zero"), "center must be"),
        (lambda: MaxNorm(2.0, blocks=0), "at least 1"),
        (lambda: Projection(LowRank(1), relative=True), "same at every scale"),
        (lambda: Projection(NonNegative(), relative=True), "same at every scale"),
        (lambda: Projection(Rotation()), r"first\.weight are 6 by 5"),
        (lambda: setattr(MaxNorm(2.0, relative=True), "onto", Ball(2.0, 1)), "another norm"),
    ],
)
def test_refusals_come_before_any_change(make, message):
    model = Regression()
    model.last.weight.data[1] = 0
    with pytest.raises(ValueError, match=message):
        trainer(make(), max_steps=1).fit(model, batches())
    assert torch.equal(model.first.weight, Regression().first.weight)


@pytest.mark.parametrize("per", ["unit", "tensor", "global"])
def test_the_monitor_ends_with_the_growth_since_the_first_start(per, capsys):
    fitter = trainer(ParameterNormMonitor(per=per), max_epochs=1)
    fitter.fit(Regression(), batches())
    fitter.save_checkpoint("one.ckpt")
    model = Regression()
    fitter = trainer(ParameterNormMonitor(per=per), max_epochs=2, enable_progress_bar=True)
    fitter.fit(model, batches(), **resuming("one.ckpt"))
    dim = 1 if per == "unit" else None
    growth = model.last.weight.norm(dim=dim) / Regression().last.weight.norm(dim=dim)
    (line,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("last.weight"))
    assert line.endswith(f" {growth.max():.2f}x")

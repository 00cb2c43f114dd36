import copy

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.testing import assert_close

from benchmarks.operations import counted
from tests.training import TOO_SHORT_TO_SETTLE, Regression, batches, trainer
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import DualAscent

pytestmark = TOO_SHORT_TO_SETTLE


def after(constraint, *values, **options):
    history = []
    for value in values:
        constraint(torch.tensor(value), **options)
        constraint.step()
        history.append(constraint.multiplier.tolist())
    return history


def slope(constraint, value, **options):
    x = torch.tensor(value, requires_grad=True)
    return torch.autograd.grad(constraint(x, **options), x)[0].tolist()


@pytest.mark.parametrize(
    ("limit", "expected", "last_slope"),
    [
        ({"max_value": 1}, [1.0, 0.0, 0.5], 0.5),
        ({"min_value": 1}, [0.0, 1.5, 1.0], -1.0),
        ({"equals": 1}, [1.0, -0.5, 0.0], 0.0),
    ],
)
def test_the_textbook_rule_by_hand(limit, expected, last_slope):
    constraint = LagrangeConstraint(**limit, lr=0.5)
    assert after(constraint, 3.0, -2.0, 2.0) == expected
    assert slope(constraint, 7.0) == last_slope


def test_pi_control_by_hand():
    constraint = LagrangeConstraint(max_value=0, lr=0.5, proportional=2, smoothing=0.5, init=1)
    # ξ = 2, then 1.5.
    assert after(constraint, 4.0, 1.0) == [1 + 2 + 2 * 2, 7 + 0.5 - 2 * 0.5]


def test_each_entry_of_a_vector_has_its_own_multiplier():
    constraint = LagrangeConstraint(max_value=[1, 2, 3], lr=1)
    assert after(constraint, [2.0, 2.0, 5.0], [2.0, 3.0, torch.nan]) == [[1, 0, 2], [2, 1, 2]]
    assert LagrangeConstraint(equals=0, shape=(2, 3)).multiplier.shape == (2, 3)


def test_damping():
    assert LagrangeConstraint(max_value=1, init=2, damping=0)(torch.tensor(4.0)) == 2 * 3
    damped = LagrangeConstraint(max_value=1, init=2, damping=4)
    assert damped(torch.tensor(4.0)) == 2 * 3 + 2 * 9
    assert damped(torch.tensor(-4.0)) == -(2**2) / (2 * 4)
    assert [slope(damped, x) for x in (4.0, 0.75, -4.0)] == [14, 1, 0]
    assert slope(LagrangeConstraint(equals=1, init=2, damping=4), -4.0) == 2 - 20


def test_the_measurement_moves_the_multiplier_and_the_stand_in_gives_the_gradient():
    constraint = LagrangeConstraint(max_value=1, lr=1, damping=2)
    assert after(constraint, 0.0, measured=4) == [3]
    assert slope(constraint, 0.0, measured=torch.tensor(2)) == 3 + 2 * 1


def test_a_step_uses_the_mean_of_training_calls_only():
    constraint = LagrangeConstraint(max_value=0, lr=1)
    for value in (1.0, 2.0, 6.0):
        constraint(torch.tensor(value))
    with torch.no_grad():
        constraint(torch.tensor(100.0))
    constraint.eval()(torch.tensor(100.0))
    constraint.step()
    constraint.step()
    assert constraint.multiplier == 3


def test_state_survives_half_precision_and_is_no_parameter():
    constraint = LagrangeConstraint(max_value=0, lr=1e-3, init=1).bfloat16()
    constraint(torch.ones((), dtype=torch.bfloat16))
    constraint.step()
    assert constraint.multiplier.item() == pytest.approx(1.001)
    assert not [*constraint.parameters(), *constraint.buffers()]
    fresh = LagrangeConstraint(max_value=0)
    fresh.load_state_dict(copy.deepcopy(constraint).state_dict())
    assert fresh.multiplier == constraint.multiplier
    with pytest.raises(RuntimeError, match="has shape"):
        LagrangeConstraint(max_value=0, shape=2).load_state_dict(constraint.state_dict())


def test_a_constraint_that_nothing_steps_raises():
    model = Regression(LagrangeConstraint(max_value=1))
    trainer(DualAscent(), max_epochs=1).fit(model, batches())
    with pytest.raises(RuntimeError, match=r"DualAscent\(\).*step\(\)"):
        trainer(max_epochs=1).fit(model, batches())


def test_neither_accumulation_nor_a_line_search_is_taken_for_that():
    w, constraint = torch.zeros(8, requires_grad=True), LagrangeConstraint(max_value=1)
    optimizer = torch.optim.LBFGS([w], max_iter=30, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        for _ in range(20):
            loss = (torch.arange(8) * (w - 3) ** 4).sum() + constraint(w.square().sum())
            loss.backward()
        return 20 * loss

    optimizer.step(closure)
    constraint.step()
    assert constraint.multiplier > 0


def test_a_compiled_constraint_that_nothing_steps_raises():
    call = torch.compile(LagrangeConstraint(max_value=1), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="nothing steps"):
        [call(torch.ones((), requires_grad=True)) for _ in range(1002)]


class WithoutDropout(Regression):
    def on_train_epoch_start(self):
        self.eval()

    def validation_step(self, batch, batch_idx):
        with torch.inference_mode(False), torch.enable_grad():
            self.constraint(torch.tensor(100.0, requires_grad=True))


def test_a_call_in_eval_mode_counts_in_training_and_not_in_validation():
    models = [kind(LagrangeConstraint(max_value=0.01)) for kind in (Regression, WithoutDropout)]
    trainer(DualAscent(), max_epochs=2).fit(models[0], batches())
    trainer(DualAscent(), max_epochs=2).fit(models[1], batches(), batches(2))
    assert models[0].constraint.multiplier > 0
    assert_close(*(model.constraint.multiplier for model in models))


def test_in_a_plain_loop_a_call_in_eval_mode_counts_if_it_is_trained_on():
    constraint = LagrangeConstraint(max_value=0, lr=1).eval()
    constraint(torch.tensor(100.0, requires_grad=True))
    constraint(torch.tensor(3.0, requires_grad=True)).backward()
    constraint.step()
    assert constraint.multiplier == 3


@pytest.mark.parametrize("calls", [16, 200])
def test_a_nan_among_accumulated_batches_leaves_the_mean_of_the_others(calls):
    constraint, values = LagrangeConstraint(max_value=0, lr=1), torch.rand(calls)
    for number, value in enumerate(values):
        constraint(value + (torch.nan if number == 4 else 0))
    constraint.step()
    assert_close(constraint.multiplier, (values.sum() - values[4]) / (calls - 1))


def test_weights_give_the_weighted_mean_and_zero_means_absent():
    constraint = LagrangeConstraint(max_value=0, shape=3, lr=1, init=1)
    first = torch.tensor([1.0, 50.0, 9.0], requires_grad=True)
    constraint(first, weight=torch.tensor([1, 0, 0])).backward()
    constraint(torch.tensor([5.0, 2.0, 9.0]), weight=torch.tensor([3, 7, 0]))
    constraint.step()
    assert constraint.multiplier.tolist() == [1 + (1 + 15) / 4, 1 + 2, 1]
    assert first.grad.tolist() == [1, 0, 0]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_mean_over_no_samples_leaves_the_gradient_finite(shape, device):
    w = torch.ones(3, requires_grad=True, device=device)
    mask = torch.tensor([[0.0, 0, 0], [1, 1, 0]], device=device)[: len(shape) + 1].squeeze()
    constraint = LagrangeConstraint(max_value=0, shape=shape, init=2)
    (w.sum() + constraint(((mask @ w) / mask.sum(-1)).sqrt())).backward()
    assert w.grad.tolist() == ([1.5, 1.5, 1] if shape else [1, 1, 1])


def test_weights_that_an_absent_value_made_nan_stop_the_fit():
    class Reciprocal(Regression):
        def parts(self, batch):
            loss, quantity = super().parts(batch)
            return loss, quantity * 0 * torch.tensor(0.0).reciprocal()

    with pytest.raises(FloatingPointError, match=r"constraint constraint .*weight=counts"):
        trainer(DualAscent(), max_epochs=2).fit(Reciprocal(LagrangeConstraint(equals=1)), batches())


@pytest.mark.parametrize("size", [6, 10_000])
def test_an_index_equals_a_full_vector_whose_other_entries_are_absent(size, device):
    limits = torch.rand(size)
    indexed, full = (LagrangeConstraint(max_value=limits, lr=0.5, init=1) for _ in range(2))
    for _ in range(30):
        for _ in range(2):
            rows, values = torch.randperm(6)[:3] * (size // 6), 2 * torch.rand(3, device=device)
            spread = torch.full((size,), torch.nan, device=device).index_put((rows,), values)
            assert_close(indexed(values, index=rows), full(spread))
        indexed.step(), full.step()
    assert_close(indexed.multiplier, full.multiplier)
    assert indexed.multiplier.ne(1).sum() == 6


@pytest.mark.parametrize("size", [4, 10_000])
def test_an_index_that_repeats_gets_its_weighted_mean(size):
    constraint = LagrangeConstraint(max_value=0, shape=size, lr=1)
    constraint(torch.tensor([1.0, 7.0, 5.0]), index=[2, 0, 2], weight=torch.tensor([1, 1, 3]))
    constraint.step()
    assert constraint.multiplier[:4].tolist() == [7, 0, 4, 0]


def test_a_step_with_an_index_touches_only_the_batch():
    constraint, values = LagrangeConstraint(max_value=0.2, shape=200_000), torch.rand(64)

    def step():
        constraint(values, index=torch.randint(200_000, (64,)))
        constraint.step()

    assert counted(step, [1, 2, 3]).largest < 2000


@pytest.mark.parametrize(("kind", "sign"), [("max_value", 1), ("min_value", -1), ("equals", 1)])
def test_an_assigned_limit_is_in_force_at_the_next_call(kind, sign):
    constraint = LagrangeConstraint(**{kind: 1}, lr=1, init=10)
    after(constraint, 1.0)
    assert constraint.satisfied
    setattr(constraint, kind, 1 - 3 * sign)
    assert (getattr(constraint, kind), constraint.satisfied) == (1 - 3 * sign, False)
    assert after(constraint, 1.0) == [13]


@pytest.mark.parametrize(
    ("limit", "mean", "noise", "is_met"),
    [
        ({"max_value": 1}, 1.005, 0, True),
        ({"max_value": 1}, 1.03, 0, False),
        ({"max_value": 1}, 1, 1, True),
        ({"max_value": 1}, 1.6, 1, False),
        ({"min_value": 0}, 0, 1, True),
        ({"min_value": 0}, -0.01, 0, False),
        ({"equals": 1}, 0.9, 0.1, False),
    ],
)
def test_satisfied_allows_for_noise(limit, mean, noise, is_met):
    constraint = LagrangeConstraint(**limit)
    assert not constraint.satisfied
    after(constraint, *(mean + noise * torch.randn(500)).tolist())
    assert constraint.satisfied is is_met


def test_other_optimizers_are_left_alone_and_change_nothing():
    def path(is_disturbed):
        x, other = (torch.zeros(2, requires_grad=True) for _ in range(2))
        optimizer, constraint = torch.optim.SGD([x], 0.05), LagrangeConstraint(max_value=1)
        stranger = torch.optim.LBFGS([other], max_iter=2)
        for _ in range(30):
            optimizer.zero_grad()
            ((x - 3).square().sum() + constraint(x.sum())).backward()
            if is_disturbed:
                other.grad = 1e6 * torch.randn(2)
                stranger.step(lambda: torch.ones(()))
                assert stranger.state[other]["t"] > 0
            optimizer.step()
            constraint.step()
        return constraint.multiplier

    assert path(True) == path(False) > 0
    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LagrangeConstraint(), "exactly one"),
        (lambda: LagrangeConstraint(max_value=1, equals=0), "exactly one"),
        (lambda: LagrangeConstraint(max_value=torch.nan), "finite"),
        (lambda: LagrangeConstraint(max_value=[1, 2], shape=3), "does not fit"),
        (lambda: LagrangeConstraint(max_value=1, lr=-1), "positive"),
        (lambda: LagrangeConstraint(max_value=1, init=-1), "init"),
        (lambda: LagrangeConstraint(max_value=1, damping=-1), "damping"),
        (lambda: LagrangeConstraint(max_value=1, proportional=1), "own gains"),
        (lambda: LagrangeConstraint(max_value=1)(torch.ones(8)), "mean over the batch"),
        (lambda: setattr(LagrangeConstraint(max_value=1), "equals", 1), "made with max_value"),
        (lambda: setattr(LagrangeConstraint(max_value=1), "max_value", [1, 2]), "does not fit"),
        (lambda: LagrangeConstraint(max_value=1)(torch.ones(1), index=[0]), "shape="),
        (lambda: LagrangeConstraint(equals=[1, 2])(torch.ones(1), index=[0.5]), "integers"),
        (lambda: LagrangeConstraint(equals=[1, 2])(torch.ones(1), index=[2]), "from 0 to 1"),
        (lambda: LagrangeConstraint(equals=[1, 2])(torch.ones(2), weight=-1), "negative"),
        (lambda: LagrangeConstraint(equals=[1, 2])(torch.ones(2), weight=[1] * 3), "weight has"),
        (lambda: trainer(DualAscent()).fit(Regression(), batches()), "no LagrangeConstraint"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

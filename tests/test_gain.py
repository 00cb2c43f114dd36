"""Heads learn in any unit, and their state dicts say which formula they are for."""

import copy
from functools import partial

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from torch import nn
from torch.testing import assert_close

import torch_normnets as tn
from benchmarks import units
from tests.heads import FEATURES, scrambled
from tests.stored_state import FOLDER, HEADS, POINTS, outputs
from tests.training import resuming, trainer
from torch_normnets.tasks import DistanceRegression, fit_norm

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")

SMALL = {
    "IQE": tn.IQE,
    "PQE": tn.PQE,
    "Polyhedral": lambda n: tn.NormDistance(tn.PolyhedralNorm(n)),
}


@pytest.mark.parametrize("name", SMALL)
def test_adam_learns_large_costs_from_the_default_start(name):
    assert units.error(SMALL[name], "hills", 1000, steps=300, features=32) < 0.3


@pytest.mark.parametrize(
    ("optimizer", "unit"),
    [
        (partial(torch.optim.SGD, lr=1e-3, momentum=0.9), 20),
        (partial(torch.optim.Adam, lr=0.01), 1),
    ],
)
def test_the_gain_is_stable_under_sgd_and_a_high_rate(optimizer, unit):
    assert units.error(tn.PQE, "hills", unit, steps=200, optimizer=optimizer, features=32) < 0.15


def test_the_gain_can_be_read_set_and_left_out():
    x, y = torch.zeros(2), torch.tensor([1.0, -1.0])
    head = tn.IQE(2)
    assert (head.output_gain, head(x, y)) == (1, 1)
    head.output_gain = 250
    assert (head.output_gain, head(x, y).item()) == pytest.approx((250, 250), rel=1e-5)
    wrapped = tn.ConcaveDistance(tn.WideNorm(2))
    before, wrapped.output_gain = wrapped(x, y), 3
    assert_close(wrapped(x, y), 3 * before)
    assert [*tn.MRN(2, learn_gain=False).parameters()] == []
    with pytest.raises(ValueError, match="has no gain"):
        tn.MRN(2, learn_gain=False).output_gain = 2
    with pytest.raises(ValueError, match="must be positive"):
        head.output_gain = 0


def test_fit_norm_leaves_the_gain_alone():
    x = torch.randn(50, 2)
    assert fit_norm(tn.MahalanobisNorm(2), x, 7 * x.norm(dim=1), steps=5).output_gain == 1


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        (tn.IQE(8, component_size=2), tn.IQE(8, component_size=4), "component_size=2.*size=4"),
        (tn.PQE(8, symmetric=True), tn.PQE(8), "symmetric=True.*symmetric=False"),
        (tn.MRN(8, groups=2), tn.MRN(8), "components=2.*components=1"),
        (tn.IQE(8, pooling="max"), tn.IQE(8, pooling="sum"), "'max'.*'sum'"),
        (
            tn.NormDistance(tn.WideNorm(8, components=2, component_size=4)),
            tn.NormDistance(tn.WideNorm(8, components=4, component_size=2)),
            "component_size=4.*component_size=2",
        ),
    ],
)
def test_a_state_dict_of_another_formula_is_refused_and_changes_nothing(saved, loading, message):
    before = copy.deepcopy(loading.state_dict())
    with pytest.raises(RuntimeError, match=message):
        loading.load_state_dict(dict(scrambled(saved).state_dict()), strict=False)
    assert_close(loading.state_dict(), before)


def test_averaged_state_dicts_load_and_damaged_options_do_not():
    head, states = tn.IQE(8), [scrambled(tn.IQE(8), seed).state_dict() for seed in range(3)]
    head.load_state_dict({key: sum(state[key] / 3 for state in states) for key in states[0]})
    assert_close(head.gain_terms, sum(state["gain_terms"] for state in states) / 3)
    with pytest.raises(RuntimeError, match="damaged"):
        head.load_state_dict(states[0] | {"_extra_state": torch.zeros(3)})


def test_a_state_dict_without_a_gain_overrides_a_learned_one_and_is_overridden_in_turn():
    for name, (state, expected) in torch.load(FOLDER / "heads.pt", weights_only=True).items():
        head = scrambled(HEADS[name](), seed=1)
        learned, before = copy.deepcopy(head.state_dict()), outputs(name, head)
        head.load_state_dict(dict(state) if "deep" in name else state)  # with no metadata too
        assert_close(outputs(name, head), expected, rtol=1e-5, atol=1e-5, msg=name)
        head.load_state_dict(learned)
        assert torch.equal(outputs(name, head), before)


def test_loading_other_parts_of_a_model_keeps_the_gain():
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2), "head": tn.MRN(2)})
    model.head.output_gain = 5
    model.load_state_dict(model.encoder.state_dict(prefix="encoder."), strict=False)
    assert model.head.output_gain == pytest.approx(5)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_that_comes_a_key_at_a_time_keeps_its_gain(assign):
    make = partial(tn.MahalanobisNorm, 2) if assign else partial(tn.WideNorm, 2)
    saved, head = scrambled(make()), make(device="meta" if assign else "cpu")
    for key, value in saved.state_dict().items():
        head.load_state_dict({key: value}, strict=False, assign=assign)
    assert_close(head.state_dict(), saved.state_dict())


def test_the_stored_gain_and_options():
    state, expected = torch.load(FOLDER / "gain.pt", weights_only=True)
    head = tn.IQE(FEATURES, component_size=4, symmetric=True)
    head.load_state_dict(state)
    assert head.output_gain == pytest.approx(20, rel=1e-4)
    assert_close(head.pairwise(*POINTS), expected)
    with pytest.raises(RuntimeError, match="symmetric=True"):
        tn.IQE(FEATURES, component_size=4).load_state_dict(state)


def test_a_rate_that_is_too_high_for_the_gain_is_named():
    with pytest.warns(UserWarning, match="gain changed 17.8-fold.*learn_gain=False"):
        units.error(tn.PQE, "hills", 1, steps=2, optimizer=partial(torch.optim.Adam, lr=0.03))


def test_from_pretrained_with_and_without_a_saved_gain(monkeypatch):
    class WithHead(transformers.GPT2Model):
        learn_gain = False

        def __init__(self, config):
            super().__init__(config)
            self.head = tn.IQE(4, learn_gain=self.learn_gain)
            self.post_init()

    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9, n_positions=4)
    old = WithHead(config)
    weights = {key: x for key, x in old.state_dict().items() if "extra_state" not in key}
    old.save_pretrained("old", state_dict=weights)
    WithHead.learn_gain, x = True, torch.randn(5, 4)
    monkeypatch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=7))
    model = WithHead.from_pretrained("old")
    assert torch.equal(model.head.pairwise(x), old.head.pairwise(x))
    model.head.output_gain = 3
    model.save_pretrained("new")
    assert WithHead.from_pretrained("new").head.output_gain == pytest.approx(3)


class OwnModule(LightningModule):
    def __init__(self, encoder, head):
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, x, y):
        return self.head(self.encoder(x), self.encoder(y))

    def training_step(self, batch, batch_idx):
        return (self(*batch[:2]) - batch[2]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def pair_run(kind, epochs, **resume):
    """`pairs_*.ckpt` were saved after one epoch of this, before heads had a gain."""
    model = scrambled(
        {"own": OwnModule, "task": DistanceRegression}[kind](nn.Linear(8, 4), tn.IQE(4))
    )
    fitter = trainer(max_epochs=2, max_steps=5 * epochs, limit_val_batches=0)
    fitter.fit(model, torch.utils.data.DataLoader([(*POINTS, torch.ones(3))] * 5, None), **resume)
    return fitter, model(*POINTS).detach()


@pytest.mark.parametrize("kind", ["own", "task"])
def test_a_checkpoint_from_before_the_gain_resumes_with_its_optimizer(kind):
    resumed = pair_run(kind, 2, **resuming(FOLDER / f"pairs_{kind}.ckpt"))[1]
    assert_close(resumed, torch.load(FOLDER / f"pairs_{kind}.pt", weights_only=True))

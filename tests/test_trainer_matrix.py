"""Each kind of callback under each Trainer setting, against a hand-written loop."""

import copy
import pickle
from functools import partial
from unittest.mock import Mock

import lightning.pytorch.callbacks
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.tuner import Tuner
from packaging.version import Version
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from tests.training import (
    KINDS,
    TOO_SHORT_TO_SETTLE,
    Kind,
    Recorder,
    Reference,
    Regression,
    RegressionMixin,
    batches,
    repeated,
    resuming,
    toggled,
    trainer,
)
from torch_normnets.callbacks import DualAscent, NormBudget

pytestmark = TOO_SHORT_TO_SETTLE


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]()


def fitted(kind, *others, module=Regression, data=None, optimizer=None, **options):
    model = module(kind.constraint(), *([optimizer] if optimizer else []))
    callback = kind.callback()
    trainer(callback, *others, **{"max_epochs": 2, **options}).fit(model, data or batches())
    return model, callback


@pytest.mark.parametrize("logger", [False, True])
def test_plain(kind, logger):
    result = fitted(kind, logger=logger and Recorder(), log_every_n_steps=2)
    reference = Reference(kind).run(batches(), 2)
    reference.check(*result)
    free = Reference(Kind()).run(batches(), 2)
    assert (free.model.last.weight - reference.model.last.weight).abs().max() > 0.05


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(kind):
    Reference(kind).run(batches(), 2).check(*fitted(kind, accelerator="cuda", devices=1), 1e-4)


def test_accumulation_with_a_short_last_group(kind):
    reference = Reference(kind).run(batches(), accumulate=3)
    assert len(reference.history) == 3
    reference.check(*fitted(kind, accumulate_grad_batches=3, max_epochs=1))


def test_gradient_clipping(kind):
    Reference(kind).run(batches(), 2, clip=0.5).check(*fitted(kind, gradient_clip_val=0.5))


def test_float64(kind):
    reference = Reference(kind, dtype=torch.float64).run(batches(dtype=torch.float64), 2)
    reference.check(*fitted(kind, precision="64-true"), 1e-12)


def test_bf16_mixed(kind):
    reference = Reference(kind).run(batches(), 2, autocast=torch.bfloat16)
    reference.check(*fitted(kind, precision="bf16-mixed"), 5e-3)


def test_bf16_true(kind):
    model, callback = fitted(kind, precision="bf16-true")
    Reference(kind).run(batches(), 2).check(model, callback, 0.04)
    assert kind.actual_multiplier(callback, model).dtype == torch.float32


class Overflowing(Regression):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1e30 if batch_idx == 3 else 1)


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_with_a_scaler_and_an_overflow(kind, fused, device):
    optimizer = partial(torch.optim.Adam, lr=0.02, eps=0.1)  # a large eps makes the scale matter
    scaler = torch.amp.GradScaler(device, init_scale=64)
    plugin = MixedPrecision("16-mixed", device, scaler)
    options = {"plugins": plugin, "accelerator": device, "devices": 1}
    result = fitted(kind, module=Overflowing, optimizer=partial(optimizer, fused=fused), **options)
    assert scaler.get_scale() == 16
    reference = Reference(kind, optimizer).run(batches(), 2, skip={3}, autocast=torch.float16)
    # A GPU does not tell the host that it skipped, so the automatic rule's turns shift by one.
    is_shifted = fused and device != "cpu" and isinstance(kind, KINDS["DualAscent-auto"])
    reference.check(*result, 5e-2 if is_shifted else 2e-3)


def test_lbfgs_with_line_search(kind):
    if isinstance(kind, (KINDS["Projection"], KINDS["NormBudget-auto"])):
        pytest.skip("test_optimum compares these with the exact answer")
    if isinstance(kind, KINDS["Lipschitz"]):
        kind.edit = lambda *_: None  # a line search gets projection alone
    optimizer = partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    data = batches(1, 16, torch.float64)
    result = fitted(kind, optimizer=optimizer, data=data, precision="64-true", max_epochs=3)
    Reference(kind, optimizer, torch.float64).run(data, 3).check(*result, 1e-7)


class CallsSuper(torch.optim.SGD):
    def __init__(self, parameters):
        torch.optim.SGD([torch.zeros(1)])  # from now on the parent's step fires hooks too
        super().__init__(parameters, lr=0.05, momentum=0.5)

    def step(self, closure=None):
        return super().step(closure)


def test_an_optimizer_whose_hooks_fire_twice(kind):
    Reference(kind).run(batches(), 2).check(*fitted(kind, optimizer=CallsSuper))


class TwoOptimizers(Regression):
    """Even batches train the first layer, and odd ones the last."""

    use_pl_optimizer = True

    def __init__(self, constraint):
        super().__init__(constraint)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(self.use_pl_optimizer)[batch_idx % 2]
        with toggled(self, optimizer):
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [self.make_optimizer(layer.parameters()) for layer in (self.first, self.last)]


class TwoRawOptimizers(TwoOptimizers):
    use_pl_optimizer = False


@pytest.mark.parametrize("module", [TwoOptimizers, TwoRawOptimizers])
def test_manual_optimization_with_two_optimizers(kind, module):
    reference = Reference(kind).start(7)
    layers = (reference.model.first, reference.model.last)
    optimizers = [reference.model.make_optimizer(layer.parameters()) for layer in layers]
    spans_both = isinstance(kind, KINDS["NormBudget"])
    for i, batch in enumerate(batches()):
        reference.optimizer = optimizers[i % 2]
        if not spans_both:
            reference.weights = lambda i=i: [layers[i % 2].weight]
        reference.done, reference.stepped = i, [layers[i % 2].weight]
        reference.step([batch])
    reference.check(*fitted(kind, module=module, max_epochs=1))


class Skipping(Regression):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx in (2, 3) else loss


@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_training_step_returning_none(kind, accumulate):
    class KeepsGradients(Skipping):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx % accumulate == 0:
                self.zero_grad()

    result = fitted(kind, module=KeepsGradients, accumulate_grad_batches=accumulate)
    Reference(kind).run(batches(), 2, accumulate, skip={2, 3}).check(*result)


class Unfreezing(Regression):
    def configure_optimizers(self):
        self.first.requires_grad_(False)
        return self.make_optimizer(self.last.parameters())

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.first.requires_grad_(True)
            self.optimizers().optimizer.add_param_group({"params": self.first.parameters()})


def test_layers_unfrozen_mid_run(kind):
    reference = Reference(kind)
    reference.model.first.requires_grad_(False)
    reference.start(14).run(batches()).model.first.requires_grad_(True)
    if isinstance(kind, KINDS["NormBudget-auto"]):  # the newcomer is brought in like the first
        kind.start(reference.weights(), 14)
    reference.run(batches()).check(*fitted(kind, module=Unfreezing))


class Tunable(Regression):
    lr = 0.05


class LateFinder(LearningRateFinder):
    optimal_lr = None

    def on_fit_start(self, trainer, pl_module):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and self.optimal_lr is None:
            self.lr_find(trainer, pl_module)


def test_lr_find_leaves_no_trace(kind):
    model, callback = Tunable(kind.constraint()), kind.callback()
    fitter = trainer(callback, max_epochs=2)
    Tuner(fitter).lr_find(model, batches(), num_training=12, update_attr=False)
    fitter.fit(model, batches())
    Reference(kind).run(batches(), 2).check(model, callback)


def test_lr_find_in_mid_fit_restores_the_multiplier(kind):
    class Watch(Callback):
        seen = ()

        def note(self, _, pl_module):
            state = (
                kind.actual_multiplier(callback, pl_module),
                pl_module.last.weight.detach().clone(),
            )
            self.seen += (state,)

        on_train_epoch_start = on_train_epoch_end = note

    model, callback, watch = Tunable(kind.constraint()), kind.callback(), Watch()
    finder = LateFinder(num_training_steps=12, update_attr=False)
    trainer(callback, watch, finder, max_epochs=4).fit(model, batches())
    assert finder.optimal_lr.results["loss"]
    assert_close(watch.seen[1], watch.seen[2], rtol=0, atol=0)


def test_a_second_fit_with_a_cached_optimizer(kind):
    model, callback = Regression(kind.constraint()), kind.callback()
    optimizer = model.configure_optimizers()
    model.make_optimizer = lambda _: optimizer
    for _ in range(2):
        trainer(callback, max_epochs=1).fit(model, batches())
        assert not optimizer._optimizer_step_post_hooks
    reference = Reference(kind).run(batches())
    reference.start(7).run(batches()).check(model, callback)


def test_an_exception_removes_the_hooks(kind):
    model, fitter = Regression(kind.constraint()), trainer(kind.callback(), max_epochs=1)
    model.parts = Mock(side_effect=KeyError)
    with pytest.raises(KeyError):
        fitter.fit(model, batches())
    assert not fitter.optimizers[0]._optimizer_step_post_hooks


class UnitBudget(KINDS["NormBudget"]):
    def callback(self):
        return NormBudget(0.5, per="unit")


class SparseBudget(KINDS["NormBudget"]):
    def callback(self):
        return NormBudget(2.0, p=1)


class AnchoredBudget(KINDS["NormBudget"]):
    def callback(self):
        return NormBudget(0.1, per="tensor", relative=True, center="initial", blocks=2)


def ema():
    if not hasattr(lightning.pytorch.callbacks, "EMAWeightAveraging"):
        pytest.skip("EMA came with Lightning 2.6")
    return lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.8)


@pytest.mark.parametrize("make", [*KINDS.values(), UnitBudget, SparseBudget, AnchoredBudget])
@pytest.mark.parametrize("step", [7, 10])
@pytest.mark.parametrize("averaged", [False, True])
def test_resume_equals_an_unbroken_run(make, step, averaged, tmp_path):
    kind = make()
    same_batch = repeated(7)  # Lightning restarts the loader of a broken epoch

    def run(*extra, **resume):
        model, callback = Regression(kind.constraint()), kind.callback()
        average = [ema()] if averaged else []
        fitter = trainer(callback, *average, *extra, max_steps=18, enable_checkpointing=bool(extra))
        fitter.fit(model, same_batch, **resume)
        return model.state_dict(), kind.actual_multiplier(callback, model)

    unbroken = run(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1))
    resumed = run(**resuming(tmp_path / f"step={step}.ckpt"))
    assert_close(resumed, unbroken, rtol=0, atol=0)


class Validated(Regression):
    def validation_step(self, batch, batch_idx):
        self.validated = self.first.weight.detach().clone()


@pytest.mark.parametrize("order", [1, -1])
def test_ema_in_either_order(kind, order, tmp_path):
    model, callback = Validated(kind.constraint()), kind.callback()
    saver = ModelCheckpoint(tmp_path)
    callbacks = [callback, ema(), saver][::order]
    fitter = trainer(*callbacks, max_epochs=2, enable_checkpointing=True)
    fitter.fit(model, batches(), batches(1))

    reference = Reference(kind).run(batches(), 2)
    average = reference.history[0]
    for state in reference.history[1:]:
        average = {name: average[name].lerp(state[name], 0.2) for name in state}
    finish(reference, average).check(model, callback)
    saved = torch.load(saver.best_model_path, weights_only=True)["state_dict"]
    assert_close(saved, dict(model.state_dict()))
    assert_close(model.validated, reference.model.first.weight)

    fitter.save_checkpoint("after.ckpt")
    assert_close(torch.load("after.ckpt", weights_only=True)["state_dict"], saved)
    fitter.validate(model, batches(1), verbose=False)
    assert_close(model.validated, reference.model.first.weight)


def finish(reference, average):
    reference.model.load_state_dict(average)
    if isinstance(reference.kind, (KINDS["MaxNorm"], KINDS["Projection"])):
        with torch.no_grad():
            reference.kind.after(reference.weights(), [])
    return reference


@pytest.mark.parametrize("order", [1, -1])
def test_swa_in_either_order(kind, order):
    model, callback = Regression(kind.constraint()), kind.callback()
    swa = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device=None)
    trainer(*[callback, swa][::order], max_epochs=4).fit(model, batches())
    reference = Reference(kind).run(batches(), 4)
    starts = reference.history[6:21:7]
    average = {name: sum(state[name] for state in starts) / 3 for name in starts[0]}
    finish(reference, average).check(model, callback)


def test_pruning(kind):
    if isinstance(kind, KINDS["Lipschitz"]):
        pytest.skip("clipping under a mask has no closed form; test_lipschitz checks its gain")
    mask = (torch.arange(30).view(6, 5) % 3 > 0).float()
    model, callback = Regression(kind.constraint()), kind.callback()
    prune.custom_from_mask(model.first, "weight", mask)
    trainer(callback, max_epochs=2).fit(model, batches())
    prune.remove(model.first, "weight")

    reference = Reference(kind)
    reference.model.first.weight.data.mul_(mask)
    reference.model.first.weight.register_hook(lambda grad: grad * mask)
    reference.run(batches(), 2).check(model, callback)


def test_the_pruning_callback_leaves_units_on_their_sphere():
    pruning = ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.15)
    model, _ = fitted(KINDS["Projection"](), pruning)
    assert (model.first.weight == 0).any()
    assert_close(model.first.weight.norm(dim=1), torch.ones(6))


@pytest.mark.parametrize("name", [name for name in KINDS if "DualAscent" not in name])
@pytest.mark.parametrize(
    "wrap",
    [parametrizations.weight_norm, torch.nn.utils.weight_norm, torch.nn.utils.spectral_norm],
)
def test_computed_weights_are_refused(name, wrap):
    model, fitter = Regression(), trainer(KINDS[name]().callback(), max_epochs=1)
    wrap(model.last)
    with pytest.raises(ValueError, match=r"last\.weight, which is computed"):
        fitter.fit(model, batches())
    assert fitter.global_step == 0


@pytest.mark.parametrize("whole", [True, False])
def test_compile(kind, whole):
    torch.compiler.reset()
    model, callback = Regression(kind.constraint()), kind.callback()
    compiled = torch.compile(model if whole else model.first, backend="aot_eager", fullgraph=True)
    if not whole:
        model.first = compiled
    trainer(callback, max_epochs=2).fit(compiled if whole else model, batches())
    model.first = getattr(model.first, "_orig_mod", model.first)
    Reference(kind).run(batches(), 2).check(model, callback)


class OldRegression(RegressionMixin, pytorch_lightning.LightningModule):
    pass


@pytest.mark.skipif(
    Version(pytorch_lightning.__version__) < Version("2.6"), reason="it refuses foreign callbacks"
)
def test_the_pytorch_lightning_package(kind):
    options = {"logger": pytorch_lightning.loggers.CSVLogger("."), "enable_checkpointing": True}
    result = fitted(kind, module=OldRegression, package=pytorch_lightning, **options)
    Reference(kind).run(batches(), 2).check(*result)


@pytest.mark.parametrize("strategy", [FSDPStrategy, DeepSpeedStrategy])
def test_fsdp1_and_deepspeed_are_refused(kind, strategy):
    stand_in = Mock(strategy=strategy.__new__(strategy))  # a real Trainer needs GPUs for these
    with pytest.raises(RuntimeError, match=f"{strategy.__name__}.*FSDP2"):
        kind.callback().setup(stand_in, Regression(), "fit")


def test_copies_and_checkpoints_after_a_fit(kind, tmp_path):
    model, callback = Regression(kind.constraint()), kind.callback()
    keys = list(model.state_dict())
    fitter = trainer(callback, max_epochs=1)
    fitter.fit(model, batches())
    assert list(model.state_dict()) == keys
    expected = kind.actual_multiplier(callback, model)
    for pair in (pickle.loads(pickle.dumps((callback, model))), copy.deepcopy((callback, model))):
        assert kind.actual_multiplier(*pair) == expected
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    # weights_only=True admits no class of ours, so the file loads without the package too.
    state = torch.load(tmp_path / "model.ckpt", weights_only=True)["state_dict"]
    assert_close(state, dict(model.state_dict()))


def test_a_nan_constraint_value_is_skipped_and_logged():
    class Glitch(Regression):
        def parts(self, batch):
            loss, quantity = super().parts(batch)
            self.seen.append(self.constraint.multiplier.item())
            return loss, quantity + (torch.nan if self.global_step == 4 else 0)

    model, logger = Glitch(KINDS["DualAscent"]().constraint()), Recorder()
    model.seen = []
    trainer(DualAscent(), max_epochs=1, logger=logger, log_every_n_steps=1).fit(model, batches())
    assert model.seen[3] != model.seen[4] == model.seen[5] != model.seen[6]
    skipped = [value for _, value in logger.curves["DualAscent/constraint/skipped_updates"]]
    assert skipped == [0, 0, 0, 0, 1, 1, 1]
    assert model.first.weight.isfinite().all()

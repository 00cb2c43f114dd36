"""The one callback that passes Lightning's hooks on to the driver."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from torch_normnets.callbacks import curves
from torch_normnets.callbacks.averaging import AverageKeeper, repair_checkpoint
from torch_normnets.callbacks.entering import EnteringWeights
from torch_normnets.callbacks.report import report
from torch_normnets.constraints.driver import Driver
from torch_normnets.constraints.rules.base import Rule, WeightRule
from torch_normnets.constraints.rules.lagrange import Ascent
from torch_normnets.constraints.weights.layers import is_kind


class Carrier(Callback):
    """A callback that carries a rule."""

    rule: Rule
    name: str | None

    def drawn(self, trainer: Trainer, prefix: str) -> None:
        """Its curves were just logged."""

    def summarize(self, trainer: Trainer) -> None:
        """The fit is ending, and the weights are final."""


def install(trainer: Any) -> None:
    """Put ours after weight averaging, which rewrites weights, and before checkpoints."""
    keeper = next((c for c in trainer.callbacks if isinstance(c, AverageKeeper)), AverageKeeper())
    adapter = adapter_of(trainer) or Adapter()
    adapter.keeper = keeper
    others = [c for c in trainer.callbacks if not isinstance(c, (AverageKeeper, Adapter))]
    ordered = sorted(
        [*others, adapter],
        key=lambda c: (is_kind(c, "Checkpoint"), isinstance(c, (Carrier, Adapter))),
    )
    has_limit = any(c.rule.holds_limit for c in others if isinstance(c, Carrier))
    trainer.callbacks = [keeper, *ordered] if has_limit else ordered


def adapter_of(trainer: Any) -> "Adapter | None":
    return next((c for c in trainer.callbacks if isinstance(c, Adapter)), None)


class Adapter(Callback):
    keeper: AverageKeeper
    on_before_zero_grad = on_after_backward = None  # type: ignore[assignment]  # Lightning skips them

    def __init__(self) -> None:
        self.driver = Driver([])
        self.carriers: dict[str, Carrier] = {}
        """Under the prefixes of their curves."""
        self.ascents: dict[str, Ascent] = {}
        self._fitted: int | None = None
        self._exits = ExitStack()
        self._pending: dict[str, Tensor] = {}
        self._entry = EnteringWeights()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fitted = id(pl_module)
        self._begin(trainer, lambda rule: True)
        for prefix, carrier in self.carriers.items():
            if isinstance(rule := carrier.rule, WeightRule):
                rank_zero_info(f"{prefix} (per {rule.selection.per}): {rule.weights.describe()}")
        # Every rank draws curves if any has a logger, since sharded norms take them all.
        self._logs = trainer.strategy.reduce_boolean_decision(bool(trainer.loggers), all=False)
        self._logs &= bool(trainer.log_every_n_steps)  # type: ignore[attr-defined]
        self._optimizers = list(trainer.optimizers)
        self._readers = curves.readers(trainer, list(self.carriers))
        self._drawn_at = self._published_at = self._backwards = 0
        self._wrap(trainer, "save_checkpoint", self._save)  # no hook sees `save_weights_only`
        self.driver.repair()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self.driver.clock.total = int(total) if 0 < total < float("inf") else None
        self._entry.resume(self.driver)
        for ascent in self.ascents.values():
            ascent.discard()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.driver.repair_if_written()  # SWA copies its average in here

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        driver = self.driver
        if trainer.optimizers != self._optimizers:  # `strategy.setup_optimizers` makes new ones
            self._optimizers = list(trainer.optimizers)
            driver.follow(self._optimizers)
        counts_steps = driver.clock.total == trainer.max_steps  # each optimizer's, if several
        driver.clock.done = trainer.global_step if counts_steps else curves.logged_step(trainer)
        if not driver.has_started:
            driver.start()
        driver.repair_if_written()
        self._steps_before = driver.steps_seen
        self._is_trained_on = not pl_module.automatic_optimization
        if self._readers or self._is_logging_step(trainer):
            for rule in driver.rules:
                rule.measures = True
        for ascent in self.ascents.values():
            ascent.begin_batch()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._backwards, self._is_trained_on = self._backwards + 1, True
        if self.ascents:
            self.driver.note_loss(loss, getattr(trainer.precision_plugin, "scaler", None))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._forget_a_batch_that_returned_none()
        # A term in the loss would count once for each batch of a short group, and not at all for a
        # batch that returned None.
        share = self._backwards / trainer.accumulate_grad_batches
        share, self._backwards = share if pl_module.automatic_optimization else 1.0, 0
        self.driver.prepare(optimizer, share, getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        driver = self.driver
        self._forget_a_batch_that_returned_none()
        driver.abandon()
        for ascent in self.ascents.values():
            ascent.set_stage(None)
        if driver.steps_seen == self._steps_before and not pl_module.automatic_optimization:
            driver.check_unseen_update()
        if (
            self._is_logging_step(trainer)
            and driver.steps_seen > self._drawn_at
            and not trainer.fit_loop._should_accumulate()
        ):
            self._draw(trainer)
        elif any(curves.reads_after_this_batch(trainer, reader) for reader in self._readers):
            self._publish(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._begin(
                trainer, lambda rule: isinstance(rule, Ascent) or self._is_averaged(trainer, rule)
            )
        self._is_first_batch = True
        for ascent in self.ascents.values():
            ascent.set_stage("validation")

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._is_first_batch:  # by now, every hook that swaps weights in has run
            self._is_first_batch = False
            self.keeper.originals = self.driver.repair(keeps_originals=True, in_full=True)
            if trainer.state.fn == "fit" and self._readers and not trainer.sanity_checking:
                self._publish(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for prefix, ascent in self.ascents.items():
            found = {f"{prefix}/{name}": x for name, x in ascent.end_validation().items()}
            if trainer.sanity_checking:
                ascent.validation = {}
            else:
                self._pending |= curves.publish(trainer, found)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._readers and self._published_at < self.driver.steps_seen:
            self._publish(trainer)
        for ascent in self.ascents.values():
            ascent.refuse_lost_weights()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for rule in self.driver.rules:
            rule.finish()
        self.driver.repair()
        if self._logs and self.driver.steps_seen > self._drawn_at:
            self._draw(trainer)
            trainer._logger_connector.log_metrics({})
        if self.driver.steps_seen and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rules = {prefix: carrier.rule for prefix, carrier in self.carriers.items()}
            with torch.no_grad():
                report(
                    trainer, [s for prefix, rule in rules.items() for s in rule.statuses(prefix)]
                )
            for carrier in self.carriers.values():
                carrier.summarize(trainer)
            for prefix, rule in rules.items():
                if isinstance(rule, WeightRule) and not rule.weights.has_trained:
                    rank_zero_warn(f"{prefix}: {rule.weights.describe()} stayed frozen to the end.")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if type(pl_module).on_train_end.__qualname__ != "ModelHooks.on_train_end":
            self.driver.repair()  # the model's own hook ran after ours

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._entry.save(checkpoint)
        if self.carriers:
            repair_checkpoint(self.driver, checkpoint)
            return
        with self._exits:
            self._begin(trainer, partial(self._is_averaged, trainer))
            repair_checkpoint(self.driver, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._entry.load(checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._exits.close()
        self._entry = EnteringWeights()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._exits.close()

    def _begin(self, trainer: Any, is_wanted: Callable[[Rule], bool]) -> None:
        self._exits.close()
        self._exits.callback(self._end)
        self.driver, counts = Driver(trainer.optimizers), Counter[str]()
        for carrier in trainer.callbacks:
            if isinstance(carrier, Carrier):
                label = carrier.name or type(carrier).__name__
                counts[label] += 1
                if is_wanted(carrier.rule):
                    prefix = label if counts[label] == 1 else f"{label}_{counts[label]}"
                    self.carriers[prefix] = carrier
                    self.driver.add(carrier.rule, trainer.lightning_module)
        self.ascents = {p: c.rule for p, c in self.carriers.items() if isinstance(c.rule, Ascent)}
        self._wrap(trainer._logger_connector, "log_metrics", self._log_with_curves)

    def _end(self) -> None:
        for carrier in self.carriers.values():
            self.driver.remove(carrier.rule)
        self.driver.follow([])
        self.driver, self.carriers, self.ascents = Driver([]), {}, {}
        self._pending, self._readers, self._optimizers, self.keeper.originals = {}, [], [], {}

    def _is_averaged(self, trainer: Any, rule: Rule) -> bool:
        """After a fit, EMA still swaps its average in to validate and to save."""
        is_fitted = rule.holds_limit and id(trainer.lightning_module) == self._fitted
        return is_fitted and any(is_kind(c, "WeightAveraging") for c in trainer.callbacks)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., None]) -> None:
        """Until the end, pass each call of this method through `wrapper`."""
        restore = (
            partial(setattr, owner, name, vars(owner)[name])
            if name in vars(owner)
            else partial(delattr, owner, name)
        )
        self._exits.callback(restore)
        setattr(owner, name, partial(wrapper, getattr(owner, name)))

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.driver.repair()
        with self._entry.hidden(self.driver):
            save(*args, **kwargs)

    def _log_with_curves(
        self, log: Callable[..., None], metrics: dict, *args: Any, **kwargs: Any
    ) -> None:
        """They join Lightning's own next write, so that a step has one row in a CSV file."""
        pending, self._pending = self._pending, {}
        log({**metrics, **pending}, *args, **kwargs)

    def _is_logging_step(self, trainer: Any) -> bool:
        return self._logs and (curves.logged_step(trainer) + 1) % trainer.log_every_n_steps == 0

    @torch.no_grad()
    def _publish(self, trainer: Trainer) -> dict[str, Tensor]:
        self._published_at = self.driver.steps_seen
        found = {
            f"{prefix}/{name}": value
            for prefix, carrier in self.carriers.items()
            for name, value in carrier.rule.curves().items()
        }
        return curves.publish(trainer, found)

    def _draw(self, trainer: Trainer) -> None:
        self._drawn_at = self.driver.steps_seen
        self._pending |= self._publish(trainer)
        for prefix, carrier in self.carriers.items():
            carrier.drawn(trainer, prefix)

    def _forget_a_batch_that_returned_none(self) -> None:
        for ascent in () if self._is_trained_on else self.ascents.values():
            ascent.forget_batch()
        self._is_trained_on = True

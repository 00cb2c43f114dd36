"""What the callbacks share: their place in the Trainer, real steps, and curves."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from torch_normnets.constraints.hooks import Closure, StepHooks, refuse_flat_shards, unwrapped


def is_kind(thing: object, *class_names: str) -> bool:
    """`isinstance` by name, since `pytorch_lightning` has its own copy of each class."""
    return any(base.__name__ in class_names for base in type(thing).__mro__)


def pending_scale(trainer: Trainer, optimizer: Optimizer) -> Tensor | float:
    """What the gradients are still scaled by: a fused optimizer unscales inside its step."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled() or scaler._scale is None:
        return 1.0
    unscaled = scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.UNSCALED
    return 1.0 if unscaled else scaler._scale


def write_scalars(trainer: Trainer, curves: Mapping[str, Tensor]) -> None:
    """Write in one call, with one transfer from the device. `self.log` costs a step's time each."""
    if not curves:
        return
    device = next(iter(curves.values())).device
    values = torch.stack([x.to(device, torch.float32).squeeze() for x in curves.values()]).cpu()
    trainer.callback_metrics.update(zip(curves, values, strict=True))
    metrics = dict(zip(curves, values.tolist(), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=logged_step(trainer))


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes metrics on this step. Logging takes as long as a small step."""
    return trainer._logger_connector.should_update_logs


def logged_step(trainer: Trainer) -> int:
    """The step under which Lightning files this batch's own metrics."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def tensorboards(trainer: Trainer) -> list[Any]:
    """The `SummaryWriter`s of the Trainer's loggers, on the rank that writes."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_kind(logger, "TensorBoardLogger")]  # type: ignore[attr-defined]


def summary(curve: str, by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One curve for each single value, and the mean and the maximum of each set of values."""
    curves = {}
    for name, values in by_name.items():
        suffix = f"/{name}" if name else ""
        if values.numel() == 1:
            curves[curve + suffix] = values
        elif values.numel() > 1:
            curves[f"{curve}_mean{suffix}"] = values.mean()
            curves[f"{curve}_max{suffix}"] = values.max()
    return curves


class StepCallback(Callback):
    """A callback that acts around optimizer steps, and draws curves on logging steps.

    No callback hook follows the step, so this one hooks into the optimizers during a fit.
    """

    def __init__(self, name: str | None) -> None:
        self.name = name
        self._prefix = name or type(self).__name__
        self._hooks: list[StepHooks] = []
        self._optimizers: list[Any] = []
        self._trainer: Trainer | None = None
        self._stepped = self._undrawn = False

    def before_step(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        return closure

    def after_step(self, optimizer: Optimizer) -> None:
        """The optimizer has returned from a step. It may come twice for one step."""

    def curves(self) -> dict[str, Tensor]:
        """The current value of each curve. Every rank calls this."""
        return {}

    def attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take references to the model's parts, which by now are placed and sharded."""

    def optimizers_changed(self, optimizers: list[Optimizer]) -> None:
        pass

    def detach(self) -> None:
        """Drop those references, so that the callback can be pickled and used again."""
        self._hook_into([])
        self._trainer = None

    def is_logging_step(self) -> bool:
        trainer = self._trainer
        return bool(trainer and trainer.loggers and is_logging_step(trainer))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        refuse_flat_shards(type(self).__name__, trainer.strategy)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        label = self.name or type(self).__name__
        ours = [c for c in callbacks if isinstance(c, StepCallback)]
        namesakes = [c for c in ours if (c.name or type(c).__name__) == label]
        number = namesakes.index(self) + 1
        self._prefix = label if number == 1 else f"{label}_{number}"
        # After weight averaging, which rewrites weights, and before checkpoints, which save them.
        trainer.callbacks = sorted(  # type: ignore[attr-defined]
            callbacks, key=lambda c: 2 if is_kind(c, "Checkpoint") else isinstance(c, StepCallback)
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, self._undrawn = trainer, False
        self.attach(trainer, pl_module)
        self._hook_into(trainer.optimizers)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._stepped = False
        if trainer.optimizers != self._optimizers:  # `strategy.setup_optimizers` makes new ones
            self._hook_into(trainer.optimizers)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._stepped and self.is_logging_step():
            self.draw(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._undrawn and trainer.loggers and trainer.log_every_n_steps:  # type: ignore[attr-defined]
            self.draw(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self.detach()

    @torch.no_grad()
    def draw(self, trainer: Trainer) -> None:
        self._undrawn = False
        write_scalars(trainer, {f"{self._prefix}/{k}": v for k, v in self.curves().items()})

    def _hook_into(self, optimizers: list[Optimizer]) -> None:
        for hooks in self._hooks:
            hooks.remove()
        self._optimizers = list(optimizers)
        plain = [unwrapped(optimizer) for optimizer in optimizers]
        self._hooks = [StepHooks(one, self.before_step, self._after_step) for one in plain]
        if plain:
            self.optimizers_changed(plain)

    def _after_step(self, optimizer: Optimizer) -> None:
        self.after_step(optimizer)
        self._stepped = self._undrawn = True

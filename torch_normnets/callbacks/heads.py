"""Callbacks that watch a model's norms and distances."""

import math
from collections.abc import Iterator

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from torch_normnets import arguments
from torch_normnets.axioms import check_axioms
from torch_normnets.baselines import MLP
from torch_normnets.callbacks.curves import logged_step, tensorboards, write_scalars
from torch_normnets.constraints.weights.layers import is_kind
from torch_normnets.constraints.weights.sharding import is_sharded
from torch_normnets.distances import Distance
from torch_normnets.norms import Norm

Watched = Norm | Distance | MLP


class _HeadCallback(Callback):
    """Reports on each head after some epochs, and at the end."""

    def __init__(self, every_n_epochs: int | None) -> None:
        self.every_n_epochs = every_n_epochs and arguments.count("every_n_epochs", every_n_epochs)
        self._reported_at = -1

    def heads(self, model: nn.Module) -> dict[str, Watched]:
        return dict(_outermost_heads(model, ""))

    def report(self, trainer: Trainer, heads: dict[str, Watched]) -> None:
        raise NotImplementedError

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reported_at = -1
        heads = self.heads(pl_module)
        if not heads:
            raise ValueError(f"{type(self).__name__} found no Norm or Distance in the model.")
        if any(is_sharded(p) for head in heads.values() for p in head.parameters()):
            raise ValueError(
                f"{type(self).__name__} cannot call a head that is sharded. Pass its parameters to "
                "fully_shard(ignored_params=...), or remove this callback."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if epoch % self.every_n_epochs == 0 if self.every_n_epochs else math.log2(epoch) % 1 == 0:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._reported_at != trainer.global_step:
            self._reported_at = trainer.global_step
            self.report(trainer, self.heads(pl_module))


class AxiomMonitor(_HeadCallback):
    """Logs, for each head and each axiom that it should obey, the share of samples that break it.

    The curves of this package's heads stay at zero. It is for your own subclasses, and baselines.

    Args:
        every_n_epochs: By default after epochs 1, 2, 4, 8 and so on. Always at the end too.
        samples: See `check_axioms`.
    """

    def __init__(self, *, every_n_epochs: int | None = None, samples: int = 256) -> None:
        super().__init__(every_n_epochs)
        self.samples = arguments.count("samples", samples)

    def report(self, trainer: Trainer, heads: dict[str, Watched]) -> None:
        rates = {
            f"AxiomMonitor/{name}/{axiom}": torch.tensor(result.rate)
            for name, head in heads.items()
            for axiom, result in check_axioms(head, samples=self.samples).results.items()
            if result.required
        }
        write_scalars(trainer, rates)


class ContourLogger(_HeadCallback):
    """Logs a picture of the unit ball of each two-dimensional head to TensorBoard.

    A distance is drawn from the origin. If the DataModule has a `true_norm`, it is drawn too.

    Args:
        every_n_epochs: By default after epochs 1, 2, 4, 8 and so on. Always at the end too.
    """

    def __init__(self, *, every_n_epochs: int | None = None) -> None:
        super().__init__(every_n_epochs)

    def heads(self, model: nn.Module) -> dict[str, Watched]:
        heads = super().heads(model)
        flat = {name: head for name, head in heads.items() if head.in_features == 2}
        if heads and not flat:
            found = ", ".join(f"{name} has {head.in_features}" for name, head in heads.items())
            raise ValueError(f"ContourLogger draws heads with in_features=2, but {found}.")
        return flat

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        others = [logger for logger in trainer.loggers if not is_kind(logger, "DummyLogger")]
        if others and not any(is_kind(logger, "TensorBoardLogger") for logger in others):
            raise ValueError("ContourLogger writes to TensorBoard. Add a TensorBoardLogger.")

    def report(self, trainer: Trainer, heads: dict[str, Watched]) -> None:
        # Not at the top, as matplotlib is slow to load.
        from torch_normnets.diagnostics import ContourRow, contour_figure

        data = getattr(trainer, "datamodule", None)
        points = getattr(data, "train", None)
        for writer in tensorboards(trainer):
            for name, head in heads.items():
                shown = _FromOrigin(head) if isinstance(head, Distance) else head
                row = ContourRow(
                    {type(head).__name__: shown},
                    getattr(data, "true_norm", None),
                    points[0] if hasattr(data, "hull") and points else None,
                )
                writer.add_figure(
                    f"ContourLogger/{name}", contour_figure(row), logged_step(trainer)
                )


class _FromOrigin(nn.Module):
    def __init__(self, distance: Distance) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.distance(torch.zeros_like(x), x)


def _outermost_heads(module: nn.Module, prefix: str) -> Iterator[tuple[str, Watched]]:
    for name, child in module.named_children():
        if isinstance(child, Watched):
            yield prefix + name, child
        else:
            yield from _outermost_heads(child, f"{prefix}{name}.")

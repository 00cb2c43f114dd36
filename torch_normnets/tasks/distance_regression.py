"""Fits an encoder and a distance to labelled pairs."""

from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.callbacks.curves import is_logging_step
from torch_normnets.diagnostics.metrics import RelativeError
from torch_normnets.distances import Distance
from torch_normnets.norms.gain import is_gain
from torch_normnets.tasks.blueprint import built, record
from torch_normnets.tasks.running import planned_steps

Batch = tuple[Tensor, Tensor, Tensor]

_TABLE_SPREAD = 0.01
_GAIN_RATE = 3e-4


class DistanceRegression(LightningModule):
    """Minimises the relative error of scale × head(encoder(source), encoder(target)).

    Batches are `(source, target, cost)`. Adam's rate rises for 50 steps, then falls to zero at the
    end of the run. `scale` is set from the first batches, so that costs may be in any unit, and is
    in the state dict. It logs `train_relative_error`, and the same for `val` and `test`.

    An `nn.Embedding` that still has torch's random start is made 100 times smaller first. That
    start is noise of size 1, which steps of the size of `lr` would take too long to undo.

    `load_from_checkpoint` rebuilds a head of this package and a plain `nn.Embedding`. Pass it any
    other module, as `encoder=` or `head=`.

    Args:
        encoder: Maps a batch of sources or targets to `[..., head.in_features]`.
        head: A `Distance`.
        lr: Adam's highest rate.
    """

    scale: Tensor
    typical_cost: Tensor

    def __init__(self, encoder: nn.Module, head: Distance, *, lr: float = 3e-3) -> None:
        super().__init__()
        encoder, head = built(encoder), built(head)
        if not isinstance(head, Distance):
            raise TypeError(
                f"head must be a Distance, not {type(head).__name__}. Wrap a norm in NormDistance."
            )
        self.encoder, self.head, self.lr = encoder, head, arguments.positive("lr", lr)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("typical_cost", torch.zeros(()))
        self.val_error, self.test_error = RelativeError(), RelativeError()

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The predicted costs, in the unit of the labels."""
        return self._predict(source, target)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__init__ is DistanceRegression.__init__:
            record(checkpoint, encoder=self.encoder, head=self.head, lr=self.lr)

    def configure_optimizers(self) -> Any:
        self._steps = steps = planned_steps(self)
        # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        fused = not self.trainer.gradient_clip_val
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if not is_gain(p)]}
        ]
        if gains := [p for p in self.parameters() if is_gain(p)]:
            groups.append({"params": gains, "lr": min(self.lr, _GAIN_RATE)})
        optimizer = torch.optim.Adam(groups, self.lr, betas=(0.9, 0.99), fused=fused)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (step + 1) / 50) * max(0, 1 - step / steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def on_train_start(self) -> None:
        if self.typical_cost > 0:  # trained before
            return
        for module in self.encoder.modules():
            if isinstance(module, nn.Embedding) and _is_untrained(module.weight):
                module.weight.mul_(_TABLE_SPREAD)
        batches = [self._as_in_training(b) for b in islice(self.trainer.train_dataloader or (), 4)]
        predicted = torch.cat([self._predict(s, t).flatten() for s, t, _ in batches]).float()
        cost = torch.cat([cost.flatten() for _, _, cost in batches]).float()
        usable = (cost > 0) & cost.isfinite()
        if not usable.any():
            raise ValueError("The first training batches have no positive, finite cost.")
        ratio = (predicted / cost)[usable].median()
        typical = cost[usable].median()
        found = torch.stack([self.scale.float() / ratio if ratio > 0 else typical, typical])
        self.scale, self.typical_cost = self.trainer.strategy.reduce(found).to(self.scale).unbind()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        source, target, cost = batch
        known = cost.isfinite()
        cost = cost.where(known, 0)
        # A floor gives pairs at no cost an error too, and keeps them from swamping the rest.
        size = cost.maximum(1e-2 * self.typical_cost)
        predicted = self._predict_in_training(source, target, size)
        if predicted.shape != cost.shape:
            raise ValueError(f"{list(predicted.shape)} pairs came with {list(cost.shape)} costs.")
        loss = (known * (predicted - cost).abs() / size).mean()
        if is_logging_step(self.trainer):
            self.log("train_relative_error", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.val_error.update(self._predict(*batch[:2]), batch[2])
        self.log("val_relative_error", self.val_error, prog_bar=True)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.test_error.update(self._predict(*batch[:2]), batch[2])
        self.log("test_relative_error", self.test_error)

    def _as_in_training(self, batch: Any) -> Batch:
        """The batch after the hooks of this module, or of the DataModule, that Lightning runs."""
        batch = self._on_before_batch_transfer(self.trainer.precision_plugin.convert_input(batch))
        return self.trainer.strategy.batch_to_device(batch)

    def _predict_in_training(self, source: Tensor, target: Tensor, size: Tensor) -> Tensor:
        return self._predict(source, target)

    def _predict(self, source: Tensor, target: Tensor) -> Tensor:
        return self.scale * self.head(self.encoder(source), self.encoder(target))


def _is_untrained(table: Tensor) -> bool:
    """Whether it looks like independent standard normal numbers, as no learned table does."""
    rows = table[:4096].float()
    # The largest singular value of such noise is about √rows + √columns; structure raises it.
    edge = sum(size**0.5 for size in rows.shape) + 4
    has_unit_spread = abs(rows.square().mean().sqrt() - 1) < 0.02 + 4 / rows.numel() ** 0.5
    return bool(table.requires_grad and has_unit_spread and torch.linalg.norm(rows, 2) < edge)

"""Fits a norm to labelled points."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, distributed, nn

from torch_normnets import arguments
from torch_normnets.callbacks.curves import is_logging_step
from torch_normnets.distances import Distance
from torch_normnets.norms import Norm
from torch_normnets.tasks.blueprint import built, record
from torch_normnets.tasks.hulls.optimizer import AdamThenLBFGS
from torch_normnets.tasks.hulls.points import check_points, check_shapes
from torch_normnets.tasks.hulls.recipe import Recipe, plan
from torch_normnets.tasks.hulls.smoothing import maxima, softened
from torch_normnets.tasks.running import planned_steps, run

MAX_HELD_POINTS = 4096
"""Up to this many training points are held whole, for L-BFGS."""

_BATCH_SIZE = 512
Batch = tuple[Tensor, Tensor]


class NormRegression(LightningModule):
    """Minimises the squared error of `head(x)` on batches `(x, target)`.

    The recipe spans the Trainer's `max_steps` or `max_epochs`, and sees only training points:

    1. Inputs are whitened and labels scaled, inside the optimizer, so their units do not matter.
    2. With at most 8 features, the search of `fit_polytope` gives a `PolyhedralNorm` its facets.
       If it explains the labels exactly, it labels more directions for any other `Norm`.
    3. Adam follows a cosine schedule. A head that pools by `"max"` starts with a soft maximum,
       which sharpens over four fifths of the run.
    4. With at most 4,096 points, L-BFGS finishes on all of them at once.

    It logs `train_mse`, `val_mse` and `test_mse`. `load_from_checkpoint` rebuilds a head of this
    package; pass it any other as `head=`.

    Args:
        head: A `Norm`, or any module `[..., features] -> [...]`.
        lr: Adam's first rate; 2.5 times that on a polytope's labels, or under a soft maximum.
        polish: The share of the steps that go to L-BFGS.
        polytopes: Whether to take step 2. Without it, the head learns by gradient alone.
    """

    def __init__(
        self, head: nn.Module, *, lr: float = 0.02, polish: float = 0.2, polytopes: bool = True
    ) -> None:
        super().__init__()
        head = built(head)
        if isinstance(head, Distance):
            raise TypeError(f"{type(head).__name__} takes two points. Use DistanceRegression.")
        if arguments.non_negative("polish", polish) > 1:
            raise ValueError(f"polish is a share of the steps, at most 1, but got {polish}.")
        self.head, self.lr = head, arguments.positive("lr", lr)
        self.polish, self.polytopes = polish, polytopes
        self._sample: tuple[Tensor, Tensor, bool] | None = None
        self._held: Batch | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__init__ is NormRegression.__init__:
            options = {"lr": self.lr, "polish": self.polish, "polytopes": self.polytopes}
            record(checkpoint, head=self.head, **options)

    def configure_optimizers(self) -> AdamThenLBFGS:
        return AdamThenLBFGS(self.head.parameters(), self.lr)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """A scaler would keep the closure from L-BFGS, and half precision would blur its losses."""
        plugin: Any = self.trainer.precision_plugin
        scaler = getattr(plugin, "scaler", None)
        if scaler is not None and self._optimizer.is_polishing:
            plugin.scaler = None
        try:
            optimizer.step(closure=optimizer_closure)
        finally:
            if scaler is not None:
                plugin.scaler = scaler

    def on_train_start(self) -> None:
        x, target, is_whole = self._sample or self._sampled(self.trainer.train_dataloader)
        check_points(self.head, x, target)
        self._recipe: Recipe = plan(self.head, x, target, is_whole, self.polytopes)
        recipe, optimizer, steps = self._recipe, self._optimizer, planned_steps(self)
        if self.global_step == 0:
            recipe.initialise(self.head, x, target)
        if isinstance(self.head, Norm) and self.head.weight is not None:
            optimizer.set_basis(self.head.weight, recipe.basis)
        optimizer.adam_steps, self._held = steps, None
        if recipe.x is not None and recipe.target is not None:
            like = next(self.head.parameters())
            self._held = recipe.x.to(like), recipe.target.to(like)
            optimizer.adam_steps = round(steps * (1 - self.polish))
        is_soft = recipe.facets is None and bool(maxima(self.head))
        self._soft_steps = min(optimizer.adam_steps, 0.8 * steps) if is_soft else 0
        if recipe.relabelled or is_soft:  # dense labels and a smooth loss both bear longer steps
            optimizer.param_groups[0]["lr"] = 2.5 * self.lr
        if recipe.facets is not None and self._held and self.polish:
            optimizer.adam_steps = 0  # its first steps would shake the facets loose

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self._held and (self._recipe.relabelled or self._optimizer.is_polishing):
            batch = self._held
        scale = self._recipe.label_scale
        is_exact = self._optimizer.is_polishing
        progress = self.global_step / self._soft_steps if self._soft_steps else 1
        precision = torch.autocast(self.device.type, enabled=False) if is_exact else nullcontext()
        with precision, softened(self.head, progress):
            loss = (self._errors(batch) / scale).square().mean()
        if is_logging_step(self.trainer):
            self.log("train_mse", loss * scale**2, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val_mse", batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test_mse", batch)

    @property
    def _optimizer(self) -> AdamThenLBFGS:
        return self.trainer.optimizers[0]  # type: ignore[return-value]

    def _errors(self, batch: Batch) -> Tensor:
        x, target = batch
        check_shapes(x, target)
        return self(x) - target

    def _evaluate(self, name: str, batch: Batch) -> None:
        errors = self._errors(batch)
        self.log(name, errors.square().mean(), batch_size=errors.numel(), sync_dist=True)

    def _sampled(self, batches: Iterable[Batch] | None) -> tuple[Tensor, Tensor, bool]:
        """The first training points of all ranks, and whether those are all that there are."""
        if isinstance(batches, Iterator):
            raise TypeError(
                "NormRegression reads the data twice. Pass a DataLoader, not an iterator."
            )
        seen: list[Batch] = []
        count = 0
        for x, target in batches or ():
            check_shapes(x, target)
            seen.append(
                (x.detach().cpu().reshape(-1, x.shape[-1]), target.detach().cpu().flatten())
            )
            count += target.numel()
            if count > MAX_HELD_POINTS:
                break
        if self.trainer.world_size > 1:
            shares: list[Any] = [None] * self.trainer.world_size
            distributed.all_gather_object(shares, seen)
            seen = [batch for share in shares for batch in share]
        x, target = map(torch.cat, zip(*seen, strict=True))
        return x, target, len(x) <= MAX_HELD_POINTS


def fit_norm(
    head: nn.Module,
    x: Tensor,
    target: Tensor,
    *,
    steps: int | None = None,
    lr: float = 0.02,
    polish: float = 0.2,
    polytopes: bool = True,
    **trainer_options: Any,
) -> Any:
    """Fit `head` in place with the recipe of `NormRegression`, and return it.

    Args:
        head: It stays on its device and in its precision; the data is converted to match.
        x: Points `[..., features]`.
        target: Their norms `[...]`.
        steps: At most this many; it stops once it no longer improves. The default is 600, or 3,000
            for more than 4,096 points, which go in batches of 512.
        lr: See `NormRegression`, also for `polish` and `polytopes`.
        **trainer_options: For the `Trainer`, which by default shows and writes nothing.

    Example:
        >>> from torch_normnets import PolyhedralNorm
        >>> x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> norm = fit_norm(PolyhedralNorm(2), x, x.abs().sum(-1))
        >>> round(norm(torch.tensor([3.0, -4.0])).item(), 3)
        7.0
    """
    task = NormRegression(head, lr=lr, polish=polish, polytopes=polytopes)
    like = next(head.parameters(), None)
    if like is None:
        raise ValueError(f"{type(head).__name__} has no parameters to fit.")
    x, target = (torch.as_tensor(data).detach().to(like) for data in (x, target))
    check_shapes(x, target)
    x, target = x.reshape(-1, x.shape[-1]), target.flatten()
    check_points(head, x, target)

    generator, is_whole = torch.Generator().manual_seed(0), len(x) <= MAX_HELD_POINTS
    rows = torch.randperm(len(x), generator=generator)[:MAX_HELD_POINTS]
    task._sample = x[rows], target[rows], is_whole
    steps = arguments.count("steps", (600 if is_whole else 3000) if steps is None else steps)

    def batches() -> Iterator[Batch]:
        while not (task.trainer.optimizers and task._optimizer.stalls >= 3):
            if len(x) <= _BATCH_SIZE:
                yield x, target
            else:
                rows = torch.randint(len(x), (_BATCH_SIZE,), generator=generator)
                yield x[rows], target[rows]

    run(task, like.device, {"max_steps": steps, **trainer_options}, train_dataloaders=batches())
    return head

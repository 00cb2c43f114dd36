"""The hull task of Pitis et al. (2020) as a DataModule."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from torch_normnets import arguments
from torch_normnets.datamodules.batches import loader
from torch_normnets.datamodules.hull import Hull, Points, Shape


class HullDataModule(LightningDataModule):
    """Points near the boundary of a convex shape, labelled with the norm that the shape defines.

    Test points lie on the boundary, in uniformly random directions, so their label is 1. As in the
    paper, the training points are some of those, each scaled by a factor from [0.85, 1.15] that
    becomes its label. Validation points are drawn apart. Everything follows from `seed` alone, so
    all ranks hold the same data. Batches are `(x, norm)`; `train`, `val` and `test` hold all.

    Args:
        shape: `"square"` (the maximum norm), `"diamond"` (the L1 norm), a random `"symmetric"` or
            `"asymmetric"` hull, or your own points `[count, dim]` around the origin.
        train_size: Training points; at most `test_size`.
        test_size: Boundary points for testing, and as many again for validation.
        seed: Seed of the shape and the points.
        dim: Defaults to 2, or to that of your points. Hulls are limited to 9 dimensions.
        noise: Standard deviation of the relative error added to the training labels.
        batch_size: Rows in a batch.
        dtype: Defaults to torch's default.

    Example:
        >>> data = HullDataModule("diamond", train_size=16)
        >>> data.train[0].shape, data.true_norm(torch.tensor([3.0, -4.0])).item()
        (torch.Size([16, 2]), 7.0)
    """

    def __init__(
        self,
        shape: Shape | Points = "asymmetric",
        *,
        train_size: int = 128,
        test_size: int = 500,
        seed: int = 0,
        dim: int | None = None,
        noise: float = 0.0,
        batch_size: int = 1024,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if arguments.count("train_size", train_size) > arguments.count("test_size", test_size):
            raise ValueError(
                f"train_size={train_size}, but training points are drawn from the "
                f"test_size={test_size} boundary points. Raise test_size or lower train_size."
            )
        arguments.non_negative("noise", noise)
        self.seed = arguments.count("seed", seed, minimum=0)
        self.batch_size = arguments.count("batch_size", batch_size)
        self.hull = Hull(shape, dim, seed)
        self.dim = self.hull.dim
        self._dtype = dtype

        rng = np.random.default_rng([seed, 1])
        directions = torch.from_numpy(rng.normal(size=(2, test_size, self.dim)))
        self._test, self._val = directions / self.hull.norm(directions).unsqueeze(-1)
        factors = torch.from_numpy(rng.uniform(0.85, 1.15, test_size))[:train_size]
        errors = torch.from_numpy(rng.normal(0, noise, train_size))
        self._train = self._test[:train_size] * factors[:, None], factors * (1 + errors)

    def true_norm(self, x: Tensor) -> Tensor:
        """The exact norm, `[..., dim] -> [...]`."""
        return self.hull.norm(x)

    @property
    def train(self) -> tuple[Tensor, Tensor]:
        return self._converted(*self._train)

    @property
    def val(self) -> tuple[Tensor, Tensor]:
        return self._converted(self._val, torch.ones(len(self._val)))

    @property
    def test(self) -> tuple[Tensor, Tensor]:
        return self._converted(self._test, torch.ones(len(self._test)))

    def train_dataloader(self) -> DataLoader[Any]:
        return loader(*self.train, batch_size=self.batch_size, shuffle_seed=self.seed)

    def val_dataloader(self) -> DataLoader[Any]:
        return loader(*self.val, batch_size=self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return loader(*self.test, batch_size=self.batch_size)

    def _converted(self, x: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
        double = self.trainer is not None and self.trainer.precision == "64-true"
        dtype = self._dtype or (torch.float64 if double else torch.get_default_dtype())
        return x.to(dtype, copy=True), norm.to(dtype, copy=True)

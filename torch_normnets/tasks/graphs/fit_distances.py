"""Fits costs that were only observed, with noise and gaps."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader

from torch_normnets import arguments
from torch_normnets.callbacks.curves import is_logging_step
from torch_normnets.datamodules.graph import Graph, adjacency_of
from torch_normnets.datamodules.labels import Label, number_ends, read_costs
from torch_normnets.datamodules.pairs import TRAIN, Pairs, split_of
from torch_normnets.tasks.graphs.graph_distance import Batch, GraphDistance
from torch_normnets.tasks.graphs.landmarks import LandmarkEmbedding, landmark_features
from torch_normnets.tasks.graphs.node_distance import NodeDistance
from torch_normnets.tasks.graphs.potentials import power_of_two
from torch_normnets.tasks.graphs.training import between, scheduled_adam, soft_largest_rise
from torch_normnets.tasks.running import planned_steps, run

_BATCH = 4096
_RATE = {"squared": 0.01, "relative": 0.03}
_SHARPNESS = {"squared": (10.0, 10_000.0), "relative": (5.0, 100.0)}
_FLOOR = 0.1
"""Added to the cost that an error is relative to. All three are in typical costs."""

_FEWEST_FEATURES = 8
_FEWEST_HELD_OUT = 50


def fit_distances(
    source: Iterable[Label],
    target: Iterable[Label],
    cost: Iterable[float],
    features: int = 64,
    *,
    directed: bool = True,
    loss: Literal["squared", "relative"] | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    **trainer_options: Any,
) -> GraphDistance:
    """Fit costs that obey the triangle inequality to observed ones, which need not.

    A pair may be observed once, often or never. Where no chain of observations leads from one
    label to another, nothing bounds the cost, and the model gives inf.

    Args:
        source: The label at which each observation starts: any text or integer.
        target: The label at which it ends.
        cost: What it cost. NaN, None and inf are gaps.
        features: Numbers for each label. With the relative loss, a tenth of the pairs is first
            held out to see whether fewer would fit less of the noise; the others are then zero.
        directed: If False, every observation also counts for the way back.
        loss: `"squared"` finds the nearest table in least squares, which is the metric nearness
            problem. `"relative"` suits noise that grows with the cost. The default is `"squared"`
            for a full table with no more labels than `features`, and `"relative"` otherwise.
        steps: Batches to train on. The default is from 1,000 to 8,000, by the number of labels.
        seed: Seed of the start and the batches.
        device: Where to train.
        **trainer_options: For the `Trainer`, which by default shows and writes nothing.

    Example:
        >>> source, target = list("abacbc"), list("bacacb")
        >>> model = fit_distances(source, target, [1, 1, 5, 2, 1, 1], steps=300)
        >>> [round(model.distance(*pair), 1) for pair in ("ab", "bc", "ac")]  # 5 was over 1 + 1
        [2.0, 2.0, 4.0]
    """
    arguments.count("features", features)
    arguments.count("seed", seed, minimum=0)
    arguments.one_of("loss", loss, (None, "squared", "relative"))
    labels, ends = number_ends(source, target)
    size, costs = len(labels), read_costs("cost", cost, ends.shape[1], gaps=True)
    known = np.isfinite(costs) & (ends[0] != ends[1])
    if not costs[known].any():
        raise ValueError("cost needs a positive, finite value between two different labels.")
    seen = adjacency_of(ends[:, known], costs[known], size, not directed)
    pairs = Pairs(*map(torch.from_numpy, (seen.row, seen.col, seen.data.astype(np.float32))))
    graph = _mean_graph(pairs, size)
    if graph.stranded:
        rank_zero_warn(
            f"{graph.stranded:,} of {size:,} labels are not joined to the rest by observations in "
            "both directions, so some costs are inf. If costs are symmetric, pass directed=False."
        )
    if loss is None:
        is_small_and_full = size <= features and graph.forward.nnz == size * (size - 1)
        loss = "squared" if is_small_and_full else "relative"
    steps = arguments.count("steps", min(max(1_000, 2 * size), 8_000) if steps is None else steps)

    def fit(some: Pairs, width: int, options: dict[str, Any]) -> _Observed:
        task = _Observed(some, labels, width, loss, seed)
        options = {"max_steps": steps, "max_epochs": -1, **options}
        if not task.fits_exactly():
            run(task, torch.device(device), options)
        return task

    width, held = features, torch.from_numpy(split_of(seen.row, seen.col, seed) != TRAIN)
    if loss == "relative" and held.sum() >= _FEWEST_HELD_OUT and pairs.cost[~held].any():
        kept, least = Pairs(*pairs[~held]), torch.inf
        for fewer in _halvings(features):
            error = fit(kept, fewer, {}).held_out_error(*pairs[held])
            if error < least:
                width, least = fewer, error
    state = fit(pairs, width, trainer_options).state_dict()
    state["encoder.weight"] = torch.nn.functional.pad(
        state["encoder.weight"], (0, features - width)
    )
    return GraphDistance.from_state_dict(state).to(device)


def _halvings(features: int) -> list[int]:
    widths = [features >> times for times in range(features.bit_length())]
    widths = [width for width in widths if width >= _FEWEST_FEATURES]
    return widths if len(widths) > 1 else []


def _mean_graph(pairs: Pairs, size: int) -> Graph:
    """An edge for each observed pair, at the mean of its costs."""
    keys, which = np.unique(pairs.source.long() * size + pairs.target, return_inverse=True)
    means = np.bincount(which, pairs.cost) / np.bincount(which)
    return Graph(adjacency_of(np.stack(np.divmod(keys, size)), means, size))


class _Observed(NodeDistance):
    """Starts from shortest paths through the observations, and regresses on them."""

    def __init__(
        self, pairs: Pairs, labels: list[str], features: int, loss: str, seed: int
    ) -> None:
        graph = _mean_graph(pairs, len(labels))
        start = landmark_features(graph, features, pairs, seed)
        unit = power_of_two(graph.edge_cost())
        encoder = LandmarkEmbedding.holding(start / unit, unit)
        super().__init__(encoder, graph.component, graph.component_edges(), labels)
        self.typical_cost.fill_(graph.edge_cost())
        self.pairs, self.loss, self.seed = pairs, loss, seed
        with torch.no_grad():  # the shortest of many noisy paths is too short
            source, target, cost = self._batch(0)
            predicted = self(source, target).sum()
            encoder.weight.mul_(cost.sum() / predicted if predicted > 0 else 1)

    def train_dataloader(self) -> DataLoader[Any]:
        steps: Any = range(max(1, self.trainer.max_steps))
        return DataLoader(
            steps, batch_size=None, collate_fn=self._batch, generator=torch.Generator()
        )

    def configure_optimizers(self) -> Any:
        self._steps = steps = planned_steps(self)
        lr = _RATE[self.loss] * (self.typical_cost / self.scale).item()
        return scheduled_adam(self, lr, lambda step: min(1, (step + 1) / 50) * (1 - step / steps))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        source, target, cost = batch
        sharpness = between(_SHARPNESS[self.loss], self.global_step / self._steps)
        scale, cost = self.scale / self.typical_cost, cost / self.typical_cost
        rise = soft_largest_rise(self.encoder.weight, source, target, (sharpness * scale)[None])
        miss = scale * rise - cost
        if self.loss == "relative":
            # Relative to the observation, a trip that was quick by chance would count for more.
            miss = miss / (scale * rise.detach() + _FLOOR)
        loss = miss.square().mean()
        if is_logging_step(self.trainer):
            self.log("train_loss", loss, prog_bar=True)
        return loss

    @torch.no_grad()
    def fits_exactly(self) -> bool:
        predicted, cost = self(self.pairs.source, self.pairs.target), self.pairs.cost
        return predicted.allclose(cost, rtol=1e-5, atol=1e-6 * self.typical_cost.item())

    @torch.no_grad()
    def held_out_error(self, source: Tensor, target: Tensor, cost: Tensor) -> float:
        """The deviance of a gamma model, which is least at the mean of the observations."""
        floor = _FLOOR * self.typical_cost.item()
        ratio = (cost + floor) / (self(source, target).cpu() + floor)
        return (ratio - ratio.log())[ratio > 0].mean().item()

    def _batch(self, index: Any) -> Batch:
        count, rng = len(self.pairs), np.random.default_rng([self.seed, index])
        rows = np.arange(count) if count <= _BATCH else rng.integers(count, size=_BATCH)
        return self.pairs[torch.from_numpy(rows)]

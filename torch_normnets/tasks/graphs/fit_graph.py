"""Fits a graph in one call, and never returns less than it started from."""

from typing import Any

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks.graphs.graph_distance import GraphDistance
from torch_normnets.tasks.graphs.landmarks import exact_nodes
from torch_normnets.tasks.graphs.potentials import repaired
from torch_normnets.tasks.running import run

_REPAIR_SHARES = 0.0, 0.25, 0.5, 0.75, 1.0
_WEIGHTS = 2.0, 1.0, 1.0, 1.0
"""Of the four figures of a report, when candidates are compared."""


def fit_graph(
    datamodule: GraphDataModule,
    features: int = 64,
    *,
    lower_bound: bool = False,
    steps: int | None = None,
    lr: float | None = None,
    device: torch.device | str = "cpu",
    **trainer_options: Any,
) -> GraphDistance:
    """Learn a graph's shortest-path costs in `features` numbers for each node.

    A graph with no more nodes than `features` is represented exactly, without training. If
    training does worse than its start at any range in validation, the start is returned.

    Args:
        datamodule: The graph.
        features: Numbers for each node.
        lower_bound: Never exceed the true cost, for any pair, rounding included. The model is then
            an admissible and consistent heuristic for A*.
        steps: Batches to train on. The default is one for each node, from 8,000 to 16,000; fewer
            for graphs of under 250 nodes, which need no more, and for those of over 35,000, where
            each step is dearer.
        lr: See `GraphDistance`.
        device: Where to train.
        **trainer_options: For the `Trainer`, which by default shows and writes nothing.

    Example:
        >>> ring = GraphDataModule.from_edges(range(30), [*range(1, 30), 0], batch_size=256)
        >>> model = fit_graph(ring, features=8, steps=50, lower_bound=True)
        >>> model.distance(3, 10), model.distance(10, 3)
        (7.0, 23.0)
    """
    steps = (
        default_steps(datamodule.num_nodes) if steps is None else arguments.count("steps", steps)
    )
    task = GraphDistance(datamodule, features, lr=lr)
    start = task.encoder.weight.detach().clone()
    if not task.encoder.is_exact:
        options = {"max_steps": steps, "max_epochs": -1, **trainer_options}
        if not (options.get("logger") or options.get("callbacks")):  # nobody would see it
            options.setdefault("limit_val_batches", 0)
        run(task, torch.device(device), options, datamodule=datamodule)
    model = GraphDistance.from_state_dict(task.state_dict()).to(device)
    if not task.encoder.is_exact:
        _keep_best(model, start.to(model.encoder.weight), datamodule, lower_bound)
    if lower_bound:
        model = model.as_lower_bound(datamodule)
    model.encoder.is_exact = task.encoder.is_exact
    return model


def default_steps(nodes: int) -> int:
    return min(32 * nodes, max(8_000, nodes), 16_000, max(3_000, 16_000 * 35_000 // nodes))


def _keep_best(model: GraphDistance, start: Tensor, data: GraphDataModule, feasible: bool) -> None:
    """Repairing helps short trips and hurts long ones, so validation decides how far to go."""
    weight = model.encoder.weight
    exact = exact_nodes(data.graph, weight.shape[1]).to(weight.device)
    trained = start.where(exact[:, None] | ~weight.isfinite(), weight)
    smooth = repaired(trained, model.scale.item(), data.graph)

    def shortfalls(features: Tensor) -> Tensor:
        weight.copy_(features)
        return model.report(data, "val").shortfalls()

    best, allowed = start, shortfalls(start)
    least = allowed @ allowed.new_tensor(_WEIGHTS)
    for share in (1.0,) if feasible else _REPAIR_SHARES:
        features = trained.lerp(smooth, share)
        found = shortfalls(features)
        total = found @ found.new_tensor(_WEIGHTS)
        if (found <= allowed + 1e-6).all() and total < least:
            best, least = features, total
    weight.copy_(best)

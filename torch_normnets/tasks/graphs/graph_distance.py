"""Learned shortest-path costs of a graph."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.diagnostics import RelativeError
from torch_normnets.distances import IQE
from torch_normnets.tasks.distance_regression import DistanceRegression
from torch_normnets.tasks.graphs.landmarks import LandmarkEmbedding
from torch_normnets.tasks.running import run

_SHARPNESS = 6.0, 80.0
"""Of the soft maximum at the first and the last step, relative to each pair's cost."""


class GraphDistance(DistanceRegression):
    """`model(source, target)` on node numbers: the learned cost, or inf if there is no path.

    The cost is maxⱼ relu(yⱼ − xⱼ) between `LandmarkEmbedding`s. Whether a path exists is not
    learned; it is looked up in the graph's strongly connected components, which the state dict
    holds too. `GraphDistance.from_state_dict` rebuilds a saved model without the graph.

    Args:
        datamodule: The graph.
        features: Numbers for each node.
        lr: By default it shrinks with the spacing of the nodes, as 0.2 / √nodes.
    """

    component: Tensor
    component_edges: Tensor

    def __init__(
        self, datamodule: GraphDataModule, features: int = 64, *, lr: float | None = None
    ) -> None:
        graph = datamodule.graph
        self._assemble(
            LandmarkEmbedding(datamodule, features),
            torch.from_numpy(graph.component),
            torch.from_numpy(graph.component_edges()),
            lr,
        )

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> "GraphDistance":
        """Rebuild a model from its `state_dict()`, or from a checkpoint's `"state_dict"`."""
        model, (nodes, features) = cls.__new__(cls), state["encoder.weight"].shape
        encoder = LandmarkEmbedding(None, features, num_nodes=nodes)
        model._assemble(encoder, state["component"].clone(), state["component_edges"].clone(), None)
        model.load_state_dict(state)
        return model

    def forward(self, source: Any, target: Any) -> Tensor:
        """The costs between node numbers, which broadcast."""
        source, target = self._nodes(source), self._nodes(target)
        return self._predict(source, target).where(self._is_reachable(source, target), torch.inf)

    def _predict_in_training(self, source: Tensor, target: Tensor, size: Tensor) -> Tensor:
        """The head's value with the gradient of a soft maximum, so that runners-up learn too."""
        first, last = _SHARPNESS
        sharpness = first * (last / first) ** (self.global_step / self._steps)
        rises = self.encoder(target) - self.encoder(source)
        with torch.no_grad():
            shares = (rises * (sharpness * self.scale / size).unsqueeze(-1)).softmax(-1)
        soft = (shares * rises).sum(-1)
        return self.scale * (rises.detach().amax(-1).relu() + (soft - soft.detach()))

    def _assemble(
        self, encoder: LandmarkEmbedding, component: Tensor, edges: Tensor, lr: float | None
    ) -> None:
        head = IQE(encoder.embedding_dim, component_size=1, pooling="max")
        super().__init__(encoder, head, lr=0.2 / len(component) ** 0.5 if lr is None else lr)
        self.scale.fill_(encoder.unit)
        self.register_buffer("component", component)
        self.register_buffer("component_edges", edges)

    def _nodes(self, numbers: Any) -> Tensor:
        nodes = torch.as_tensor(numbers, device=self.device)
        if nodes.numel() and (nodes.is_floating_point() or nodes.dtype == torch.bool):
            raise TypeError(
                f"Expected node numbers, but got {nodes.dtype}. Use node_index(labels)."
            )
        if nodes.numel() and not 0 <= nodes.min() <= nodes.max() < len(self.component):
            raise IndexError(
                f"Node numbers run from 0 to {len(self.component) - 1}, but got {nodes.min()} to "
                f"{nodes.max()}. Use the datamodule's node_index(labels)."
            )
        return nodes.long()

    def _is_reachable(self, source: Tensor, target: Tensor) -> Tensor:
        start, end = torch.broadcast_tensors(self.component[source], self.component[target])
        reachable = start == end
        if reachable.all() or self.component_edges.numel() == 0:
            return reachable
        apart = ~reachable
        starts, ends = start[apart].cpu().numpy(), end[apart].cpu().numpy()
        size, edges = int(self.component.max()) + 1, self.component_edges.cpu().numpy()
        links = sparse.csr_array((np.ones(edges.shape[1]), edges.astype(np.int32)), (size, size))
        found, order = np.zeros(len(starts), bool), np.argsort(starts)
        for rows in np.split(order, np.flatnonzero(np.diff(starts[order])) + 1):
            seen = csgraph.breadth_first_order(links, starts[rows[0]], return_predecessors=False)
            found[rows] = np.isin(ends[rows], seen)
        return reachable.masked_scatter(apart, torch.from_numpy(found).to(self.device))


def fit_graph(
    datamodule: GraphDataModule,
    features: int = 64,
    *,
    steps: int | None = None,
    lr: float | None = None,
    device: torch.device | str = "cpu",
    **trainer_options: Any,
) -> GraphDistance:
    """Learn a graph's shortest-path costs in `features` numbers for each node.

    A graph with no more nodes than `features` is represented exactly, without training. If
    training does worse than its start on the validation pairs, the start is returned.

    Args:
        datamodule: The graph.
        features: Numbers for each node.
        steps: Batches to train on. The default is 8,000; fewer for graphs of under 250 nodes,
            which need no more, and for those of over 30,000, where each step is dearer.
        lr: See `GraphDistance`.
        device: Where to train.
        **trainer_options: For the `Trainer`, which by default shows and writes nothing.

    Example:
        >>> ring = sparse.coo_array((np.ones(30), (np.arange(30), np.arange(1, 31) % 30)))
        >>> model = fit_graph(GraphDataModule(ring, batch_size=256), features=8, steps=200)
        >>> round(model(3, 10).item()), round(model(10, 3).item())
        (7, 23)
    """
    nodes = datamodule.num_nodes
    if steps is None:
        steps = min(32 * nodes, 8_000, max(3_000, 240_000_000 // nodes))
    arguments.count("steps", steps)
    model = GraphDistance(datamodule, features, lr=lr)
    if not model.encoder.is_exact:
        options = {"max_steps": steps, "max_epochs": -1, **trainer_options}
        start, start_error = deepcopy(model.state_dict()), _validation_error(model, datamodule)
        run(model, torch.device(device), options, datamodule=datamodule)
        if start_error < _validation_error(model, datamodule):  # on a tree or a ring it is exact
            model.load_state_dict(start)
    return model.to(device).requires_grad_(False).eval()


@torch.no_grad()
def _validation_error(model: GraphDistance, datamodule: GraphDataModule) -> float:
    error = RelativeError().to(model.device)
    for source, target, cost in datamodule.val_dataloader():
        error.update(model(source, target), cost.to(model.device))
    return error.compute().item() if error.update_called else torch.nan

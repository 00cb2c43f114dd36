"""Learned shortest-path costs of a graph."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.callbacks.curves import is_logging_step
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.labels import Label
from torch_normnets.datamodules.pairs import TEST, TRAIN, VAL
from torch_normnets.tasks.graphs.landmarks import LandmarkEmbedding
from torch_normnets.tasks.graphs.node_distance import NodeDistance
from torch_normnets.tasks.graphs.potentials import exactly_feasible, power_of_two, repaired
from torch_normnets.tasks.graphs.report import RangeReport, mean_relative_error, near_figures
from torch_normnets.tasks.graphs.training import between, scheduled_adam, soft_largest_rise
from torch_normnets.tasks.running import planned_steps

Batch = tuple[Tensor, Tensor, Tensor]


class _Round(NamedTuple):
    end: float
    """As a share of the run."""
    rate: float
    """As a share of `lr`."""
    floor: float
    """In spacings of the nodes. Errors of shorter trips are taken relative to this."""
    sharpness: tuple[float, float]
    """Of the soft maximum at the round's start and end, relative to each pair's cost."""
    stride: float
    """The power of the graph's stride, 1 for most graphs, that the rate and the floor follow."""


# Large steps lay out the long trips, and smaller ones then fit ever shorter trips.
_ROUNDS = (
    _Round(0.5, 1.0, 15.0, (10, 80), 1.0),
    _Round(0.75, 0.2, 3.0, (30, 120), 0.5),
    _Round(1.0, 0.04, 0.7, (60, 200), 0.0),
)


class GraphDistance(NodeDistance):
    """`model(source, target)` on node numbers: the learned cost, or inf if there is no path.

    The cost is maxⱼ relu(yⱼ − xⱼ) between `LandmarkEmbedding`s. Whether a path exists is not
    learned; it is looked up in the graph's strongly connected components. The state dict holds
    those and the labels, so `GraphDistance.from_state_dict` rebuilds a model without the graph.

    It logs `train_relative_error`. For `val` and `test` it logs the figures of `report`, as
    `val_relative_error`, `val_nearest_10_error`, `val_next_90_error` and `val_recall_10`.

    Args:
        datamodule: The graph.
        features: Numbers for each node.
        lr: Adam's highest rate. By default a step is a third of the spacing of the nodes, and up to
            six times that where trips have very many edges.
    """

    near_share = 0.4
    """What it asks of a `GraphDataModule`."""

    def __init__(
        self, datamodule: GraphDataModule, features: int = 64, *, lr: float | None = None
    ) -> None:
        lr, graph = None if lr is None else arguments.positive("lr", lr), datamodule.graph
        encoder = LandmarkEmbedding(datamodule, features)
        super().__init__(encoder, graph.component, graph.component_edges(), datamodule.labels)
        self.lr = lr
        self._data: GraphDataModule | None = datamodule

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Tensor], *, labels: Iterable[Label] | None = None
    ) -> "GraphDistance":
        """Rebuild a model from its `state_dict()`, or from a checkpoint's `"state_dict"`.

        It is on the CPU, in evaluation mode and without gradients. `labels` names the nodes of a
        state that was saved without labels.
        """
        if "encoder.weight" not in state:
            raise ValueError(
                f"This is not the state dict of a graph model: its keys are {list(state)[:5]}. "
                'Of a checkpoint, pass checkpoint["state_dict"].'
            )
        model = cls.__new__(cls)
        encoder = LandmarkEmbedding.holding(torch.empty(state["encoder.weight"].shape))
        encoder.unit = state["scale"].item()
        parts = state["component"].cpu(), state["component_edges"].cpu()
        NodeDistance.__init__(model, encoder, *parts, labels)
        model.lr = model._data = None
        named = {} if labels is None else {"encoded_labels": model.encoded_labels}
        model.load_state_dict({**state, **named})
        return model.requires_grad_(False).eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, **options: Any
    ) -> "GraphDistance":
        """With no `datamodule=`, the model of `from_state_dict`, which needs no graph."""
        if "datamodule" in options:
            return super().load_from_checkpoint(checkpoint_path, map_location, **options)
        state = torch.load(checkpoint_path, "cpu", weights_only=True)["state_dict"]
        model = cls.from_state_dict(state, labels=options.get("labels"))
        return model.to(map_location) if isinstance(map_location, (str, torch.device)) else model

    @torch.no_grad()
    def report(
        self, datamodule: GraphDataModule, split: Literal["val", "test"] = "test"
    ) -> RangeReport:
        """The errors `all_pairs`, `nearest_10` and `next_90`, and the recall `recall_10`.

        The first is over held-out pairs. The others are over all the nearest nodes of up to 500
        sources, trained on or not, as a user who looks for the nearest would meet them.
        """
        self._check_nodes(datamodule)
        number = VAL if arguments.one_of("split", split, ("val", "test")) == "val" else TEST
        pairs, rows = datamodule.pairs(number), datamodule.rows(number)
        table = self.pairwise(rows.source, torch.arange(datamodule.num_nodes))
        error = mean_relative_error(self(pairs.source, pairs.target), pairs.cost)
        return RangeReport(error, *near_figures(table, rows))

    @torch.no_grad()
    def as_lower_bound(self, datamodule: GraphDataModule) -> "GraphDistance":
        """A copy that is never above a true cost of this graph, which is checked on every edge.

        The graph needs the same nodes as the one that was fitted, but its edges may have changed.
        """
        self._check_nodes(datamodule)
        graph, unit = datamodule.graph, self.scale.item()
        features = exactly_feasible(repaired(self.encoder.weight, unit, graph), unit, graph)
        unit = power_of_two(unit)
        state = self.state_dict() | {
            "encoder.weight": features / unit,
            "scale": features.new_tensor(unit),
            "component": torch.from_numpy(graph.component),
            "component_edges": torch.from_numpy(graph.component_edges()),
            "is_lower_bound": torch.tensor(True),
        }
        return GraphDistance.from_state_dict(state).to(self.scale.device)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.requires_grad_(True).train()

    def configure_optimizers(self) -> Any:
        self._steps, data = planned_steps(self), self._datamodule()
        self.typical_cost.fill_(max(data.pairs(TRAIN).cost.median().item(), data.graph.edge_cost()))
        # On a map the two agree. The second is for graphs whose edges leap, as flights do.
        spread = 1.4 * self.typical_cost.item() / data.num_nodes**0.5
        self._spacing = min(data.graph.edge_cost(), spread)
        # Where a trip has hundreds of edges, steps of one edge's size would not get far enough.
        self._stride = min(max(1.0, self.typical_cost.item() / self._spacing / 60) ** 1.5, 6.0)
        lr = self.lr or self._stride * self._spacing / self.scale.item() / 3
        return scheduled_adam(self, lr, self._rate)

    def on_train_start(self) -> None:
        self.is_lower_bound.fill_(False)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        source, target, cost = batch
        current, progress, _ = self._round(self.global_step)
        size = cost.clamp(min=current.floor * self._stride**current.stride * self._spacing)
        sharpness = between(current.sharpness, progress) * self.scale / size
        miss = self._predict_in_training(source, target, sharpness) - cost
        if is_logging_step(self.trainer):
            error = miss.detach().abs() / cost.clamp(min=self._spacing / 10)
            self.log("train_relative_error", error.mean(), prog_bar=True)
        return (miss.abs() / size).mean()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(*args, **kwargs)
        if self._round(step)[0] != self._round(step + 1)[0]:
            self._repair()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_error("val", *batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._log_error("test", *batch)

    def on_validation_epoch_end(self) -> None:
        self._log_ranges("val", VAL)

    def on_test_epoch_end(self) -> None:
        self._log_ranges("test", TEST)

    def _predict_in_training(self, source: Tensor, target: Tensor, sharpness: Tensor) -> Tensor:
        return self.scale * soft_largest_rise(self.encoder.weight, source, target, sharpness)

    def _repair(self) -> None:
        """Large steps leave the features rough between neighbours, which this smooths at once."""
        features, graph = self.encoder.weight.detach(), self._datamodule().graph
        features.copy_(repaired(features, self.scale.item(), graph))

    def _log_error(self, stage: str, source: Tensor, target: Tensor, cost: Tensor) -> None:
        count = int(((cost > 0) & cost.isfinite()).sum())
        error = mean_relative_error(self(source, target), cost.cpu()) if count else 0.0
        self.log(f"{stage}_relative_error", error, prog_bar=True, batch_size=count, sync_dist=True)

    def _log_ranges(self, stage: str, split: int) -> None:
        data = self._datamodule()
        rows = data.rows(split)
        figures = near_figures(self.pairwise(rows.source, torch.arange(data.num_nodes)), rows)
        for name, value in zip(
            ("nearest_10_error", "next_90_error", "recall_10"), figures, strict=True
        ):
            self.log(f"{stage}_{name}", value, sync_dist=True)

    def _round(self, step: int) -> tuple[_Round, float, float]:
        """The round that a step is in, how far through it that is, and the steps it has had."""
        start = 0.0
        for current in _ROUNDS:
            end = current.end * self._steps
            if step < end or current is _ROUNDS[-1]:
                break
            start = end
        return current, min(1, (step - start) / (end - start)), step - start

    def _rate(self, step: int) -> float:
        current, progress, taken = self._round(step)
        rate = current.rate * self._stride ** (current.stride - 1)
        return rate * min(1, (taken + 1) / 50) * (1 - progress)

    def _datamodule(self) -> GraphDataModule:
        given = getattr(self.trainer, "datamodule", None)
        data = given if isinstance(given, GraphDataModule) else self._data
        if data is None:
            raise ValueError("A loaded model has no graph. Pass the Trainer datamodule=.")
        self._check_nodes(data)
        return data

    def _check_nodes(self, data: GraphDataModule) -> None:
        named = self.labels is not None and data.labels is not None
        if data.num_nodes != len(self.component) or (named and data.labels != self.labels):
            raise ValueError(
                f"This graph's {data.num_nodes:,} nodes are not the model's "
                f"{len(self.component):,} in the same order. List its edges as before, or fit a "
                "new model."
            )

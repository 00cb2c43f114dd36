"""Learned shortest-path costs beside torchqmet, embeddings and landmarks; and large graphs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing import parser, peak_megabytes, peer, row, table
from examples.road_distances import one_way_grid
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks import GraphDistance, fit_graph

FEATURES = 64
RATES = (3e-3, 1e-2, 3e-2, 1e-1)
Predict = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def error(predict: Predict, batches: torch.utils.data.DataLoader) -> float:
    errors = [(predict(s, t) / cost - 1).abs()[cost > 0] for s, t, cost in batches]
    return torch.cat(errors).mean().item()


class Formula(nn.Module):
    def __init__(self, formula: Predict) -> None:
        super().__init__()
        self.forward = formula


def rivals(torchqmet: ModuleType | None) -> dict[str, Callable[[], nn.Module]]:
    heads = {
        "Euclidean embedding": lambda: Formula(lambda x, y: (y - x).norm(dim=-1)),
        "asymmetric L1 embedding": lambda: Formula(lambda x, y: (y - x).relu().sum(-1) / 4),
    }
    if torchqmet:
        heads["torchqmet IQE"] = partial(torchqmet.IQE, FEATURES, 16)
        heads["torchqmet Deep Norm"] = partial(torchqmet.DeepNorm, FEATURES, 64)
    return heads


def train(
    make: Callable[[], nn.Module], data: GraphDataModule, lr: float, seconds: float
) -> Predict:
    """The same pairs, loss and schedule as ours, for a fixed time."""
    torch.manual_seed(0)
    head, nodes = make(), nn.Embedding(data.num_nodes, FEATURES)
    nn.init.normal_(nodes.weight, std=0.1)
    pairs = data.pairs(0)
    unit = pairs.cost.mean()
    groups = [{"params": nodes.parameters()}, {"params": head.parameters()}]
    # Not fused: torchqmet's Deep Norm would then miss that it has to clamp its weights.
    optimizer, start = torch.optim.Adam(groups, betas=(0.9, 0.99)), time.perf_counter()

    def predict(source: Tensor, target: Tensor) -> Tensor:
        return unit * head(nodes(source), nodes(target))

    while (left := 1 - (time.perf_counter() - start) / seconds) > 0:
        for group, rate in zip(optimizer.param_groups, (lr, 3e-3), strict=True):
            group["lr"] = rate * left
        source, target, cost = pairs[torch.randint(len(pairs), (1024,))]
        optimizer.zero_grad()
        ((predict(source, target) - cost).abs() / cost.clamp(min=unit / 100)).mean().backward()
        optimizer.step()
    return predict


def farthest_landmarks(data: GraphDataModule) -> Predict:
    """The classic bound from 32 landmarks, each as far as possible from the others."""
    largest = data.graph.component == np.bincount(data.graph.component).argmax()
    nearest, potentials = np.where(largest, np.inf, -1), []
    for _ in range(FEATURES // 2):
        root = nearest.argmax()[None]
        out, back = (next(data.graph.trees(root, inward=way))[1][0] for way in (False, True))
        nearest = np.minimum(nearest, out + back)
        potentials += [np.minimum(out, out[largest].max()), -np.minimum(back, back[largest].max())]
    columns = torch.tensor(np.stack(potentials, 1)).float()
    return lambda source, target: (columns[target] - columns[source]).amax(-1).relu()


def compare(
    name: str, data: GraphDataModule, torchqmet: ModuleType | None, steps: int | None
) -> None:
    start = time.perf_counter()
    model = fit_graph(data, FEATURES, steps=steps)
    seconds, test = time.perf_counter() - start, data.test_dataloader()
    table(f"{name}: mean relative error on unseen pairs, {seconds:.0f} s each", "method", "error")
    row("fit_graph", f"{error(model, test):.2%}")
    row("its start, untrained", f"{error(GraphDistance(data, FEATURES), test):.2%}")
    row("32 farthest landmarks", f"{error(farthest_landmarks(data), test):.2%}")
    for rival, make in rivals(torchqmet).items():
        trials = {
            lr: error(train(make, data, lr, seconds / 12), data.val_dataloader()) for lr in RATES
        }
        lr = min(trials, key=trials.__getitem__)
        row(f"{rival}, rate {lr:g}", f"{error(train(make, data, lr, seconds), test):.2%}")


def large(side: int, steps: int | None) -> Callable[[], None]:
    def run() -> None:
        adjacency, start = one_way_grid(side), time.perf_counter()
        data = GraphDataModule(adjacency)
        data.setup()
        ready = time.perf_counter()
        model = fit_graph(data, FEATURES, steps=steps)
        times = f"{ready - start:.0f} s | {time.perf_counter() - ready:.0f} s"
        result = f"{error(model, data.test_dataloader()):.2%}"
        print(f"| {side**2:,} | {steps or 'default'} | {times} | {result} |", end=" ", flush=True)

    return run


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument(
        "files", nargs="*", help="PATH, or PATH:SOURCE,TARGET,WEIGHT for other names"
    )
    options.add_argument(
        "--sides", type=int, nargs="*", default=[], help="of large generated grids"
    )
    options.add_argument("--steps", type=int)
    args = options.parse_args(argv)
    torchqmet, steps = peer("torchqmet"), 5 if args.quick else args.steps
    for file in args.files:
        path, names = file.rsplit(":", 1) if "," in file else (file, "source,target,weight")
        columns = dict(zip(("source", "target", "weight"), names.split(","), strict=True))
        compare(Path(path).name, GraphDataModule.from_csv(path, **columns), torchqmet, steps)
    if not args.files and not args.sides:
        grid = GraphDataModule(one_way_grid(15 if args.quick else 40))
        compare("A generated grid", grid, torchqmet, steps)
    if args.sides:
        table("Large grids", "nodes", "steps", "set-up", "fit", "error", "memory beyond imports")
    for side in args.sides:
        print(f"{peak_megabytes(large, side, steps):,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()

"""Learned shortest-path costs beside torchqmet, embeddings and landmarks; and large graphs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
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
SETTINGS = list(product((1e-2, 3e-2, 1e-1), (0.0, 0.3)))
"""A peer's rate, and the share of its time that it first spends on squared errors."""
Predict = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def error(predict: Predict, batches: torch.utils.data.DataLoader) -> float:
    errors = [(predict(s, t).cpu() / cost - 1).abs()[cost > 0] for s, t, cost in batches]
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
        # From random embeddings, its usual components of 16 can stay on a plateau.
        heads["torchqmet IQE, components of 2"] = partial(torchqmet.IQE, FEATURES, 2)
        heads["torchqmet Deep Norm"] = partial(torchqmet.DeepNorm, FEATURES, 64)
    return heads


def train(
    make: Callable[[], nn.Module],
    data: GraphDataModule,
    setting: Sequence[float],
    seconds: float,
    device: str,
) -> Predict:
    """The same pairs, loss and schedule as ours, for a fixed time."""
    lr, warm_up = setting
    torch.manual_seed(0)
    head, nodes = make().to(device), nn.Embedding(data.num_nodes, FEATURES, device=device)
    nn.init.normal_(nodes.weight, std=0.1)
    pairs = data.pairs(0)
    unit = pairs.cost.mean().item()
    groups = [{"params": nodes.parameters()}, {"params": head.parameters()}]
    # Not fused: torchqmet's Deep Norm would then miss that it has to clamp its weights.
    optimizer, start = torch.optim.Adam(groups, betas=(0.9, 0.99)), time.perf_counter()

    def predict(source: Tensor, target: Tensor) -> Tensor:
        return unit * head(nodes(source.to(device)), nodes(target.to(device)))

    while (left := 1 - (time.perf_counter() - start) / seconds) > 0:
        for group, rate in zip(optimizer.param_groups, (lr, 3e-3), strict=True):
            group["lr"] = rate * left
        source, target, cost = pairs[torch.randint(len(pairs), (1024,))]
        cost = cost.to(device)
        optimizer.zero_grad()
        misses = predict(source, target) - cost
        if 1 - left < warm_up:  # these lay out the far pairs, which relative errors neglect
            (misses / unit).square().mean().backward()
        else:
            (misses.abs() / cost.clamp(min=unit / 100)).mean().backward()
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
    name: str, data: GraphDataModule, torchqmet: ModuleType | None, steps: int | None, device: str
) -> None:
    start = time.perf_counter()
    model = fit_graph(data, FEATURES, steps=steps, device=device)
    seconds, test = time.perf_counter() - start, data.test_dataloader()
    table(f"{name}: mean relative error on unseen pairs, {seconds:.0f} s each", "method", "error")
    row("fit_graph", f"{error(model, test):.2%}")
    row("its start, untrained", f"{error(GraphDistance(data, FEATURES), test):.2%}")
    row("32 farthest landmarks", f"{error(farthest_landmarks(data), test):.2%}")
    for rival, make in rivals(torchqmet).items():
        trials = {
            setting: error(train(make, data, setting, seconds / 5, device), data.val_dataloader())
            for setting in SETTINGS
        }
        best = min(trials, key=trials.__getitem__)
        row(f"{rival}, {best}", f"{error(train(make, data, best, seconds, device), test):.2%}")


def large(side: int, steps: int | None, device: str) -> Callable[[], None]:
    def run() -> None:
        adjacency, start = one_way_grid(side), time.perf_counter()
        data = GraphDataModule(adjacency)
        data.setup()
        ready = time.perf_counter()
        model = fit_graph(data, FEATURES, steps=steps, device=device)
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
        compare(
            Path(path).name,
            GraphDataModule.from_csv(path, **columns),
            torchqmet,
            steps,
            args.device,
        )
    if not args.files and not args.sides:
        grid = GraphDataModule(one_way_grid(15 if args.quick else 40))
        compare("A generated grid", grid, torchqmet, steps, args.device)
    if args.sides:
        table("Large grids", "nodes", "steps", "set-up", "fit", "error", "memory beyond imports")
    for side in args.sides:
        print(f"{peak_megabytes(large, side, steps, args.device):,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()

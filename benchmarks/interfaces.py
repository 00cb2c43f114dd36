"""The time of each remaining feature, at a usual size and at ten times that."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Callback

import torch_normnets as tn
from benchmarks.digits import Classifier, batches, silent_trainer
from benchmarks.timing import ms, once, parser, race, row, table
from examples.road_distances import one_way_grid
from torch_normnets import callbacks, diagnostics, tasks
from torch_normnets.constraints import Ball, Sphere
from torch_normnets.datamodules import GraphDataModule, HullDataModule

Work = Callable[[], object]
AROUND_THE_START = {"per": "tensor", "relative": True, "center": "initial"}


def import_time() -> float:
    code = "import time, torch; t = time.time(); import torch_normnets; print(time.time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))


class Constrained(Classifier):
    def __init__(self) -> None:
        super().__init__("MLP")
        self.limit = tn.LagrangeConstraint(min_value=1.0)

    def training_step(self, batch: tuple, batch_idx: int) -> torch.Tensor:
        loss = super().training_step(batch, batch_idx)
        return loss + self.limit(loss)


def in_trainer(steps: int, device: str, *chosen: Callback) -> Work:
    dual = any(isinstance(callback, callbacks.DualAscent) for callback in chosen)
    model = Constrained() if dual else Classifier("MLP")
    return lambda: silent_trainer(*chosen, accelerator=device).fit(model, batches(steps))


def in_plain_loop(steps: int, device: str, feature: str) -> Work:
    model = Constrained() if feature == "LagrangeConstraint" else Classifier("MLP")
    optimizer = model.to(device).configure_optimizers()
    if feature == "constrain":
        tn.constrain(model, optimizer, Ball(0.5))
    if feature == "around the start":
        tn.constrain(model, optimizer, Ball(0.1), **AROUND_THE_START)

    def run() -> None:
        for batch in batches(steps):
            optimizer.zero_grad()
            model.training_step([part.to(device) for part in batch], 0).backward()
            optimizer.step()
            if feature == "LagrangeConstraint":
                model.limit.step()

    return run


def steps_of_a_tiny_model(steps: int, device: str) -> None:
    fit, loop = partial(in_trainer, steps, device), partial(in_plain_loop, steps, device)
    work = {
        "Trainer alone": fit(),
        "+ MaxNorm": fit(callbacks.MaxNorm(0.5)),
        "+ Projection, tangent": fit(callbacks.Projection(Sphere(1), tangent=True)),
        "+ NormPenalty": fit(callbacks.NormPenalty(1e-3)),
        "+ NormBudget": fit(callbacks.NormBudget(4.0)),
        "+ MaxNorm, relative": fit(callbacks.MaxNorm(1.1, relative=True)),
        "+ NormBudget, around the start": fit(callbacks.NormBudget(0.1, **AROUND_THE_START)),
        "+ Lipschitz": fit(callbacks.Lipschitz(1.0)),
        "+ DualAscent": fit(callbacks.DualAscent()),
        "plain loop alone": loop(""),
        "+ constrain": loop("constrain"),
        "+ constrain, around the start": loop("around the start"),
        "+ LagrangeConstraint": loop("LagrangeConstraint"),
    }
    table("One step of a 64-64-10 network, where fixed costs are all that shows", "loop", "time")
    for name, seconds in zip(work, race(*work.values(), seconds=0.15 * steps), strict=True):
        row(name, ms(seconds / steps))


def metric(kind: type, arguments: int, device: str, size: int) -> Work:
    return partial(kind().to(device).update, *torch.rand(arguments, size, device=device))


def figure(panels: int) -> Work:
    drawn = diagnostics.ContourRow({str(i): tn.DeepNorm(2) for i in range(min(panels, 6))})
    rows = [drawn] * max(1, panels // 6)
    return lambda: diagnostics.contour_figure(rows).draw_without_rendering()


def graph(nodes: int) -> Work:
    adjacency = one_way_grid(round(nodes**0.5))
    return lambda: GraphDataModule(adjacency).setup()


def edge_list(edges: int) -> Work:
    folder = tempfile.TemporaryDirectory()
    rows = (f"n{i},n{(i + 1) % edges},{i % 97}.5\n" for i in range(edges))
    Path(folder.name, "edges.csv").write_text("source,target,weight\n" + "".join(rows))
    return lambda: GraphDataModule.from_csv(Path(folder.name, "edges.csv"))


def weight_step(make: Callable[[], Callback], device: str, weights: int) -> Work:
    """A step of SGD on one square layer, under a limit that binds."""
    layer = torch.nn.Linear(*[4 * max(1, round(weights**0.5 / 4))] * 2, False, device)
    optimizer, layer.weight.grad = (
        torch.optim.SGD([layer.weight], 1),
        torch.randn_like(layer.weight),
    )
    layer.weight.grad *= 0.01 * layer.weight.detach().std()
    make().attach(layer, optimizer, steps=1)
    return optimizer.step


def edge_columns(edges: int) -> Work:
    names = [f"n{i}" for i in range(edges)]
    return partial(GraphDataModule.from_edges, names, names[1:] + names[:1], [1.5] * edges)


def observed_table(costs: int) -> Work:
    places = torch.rand(round(costs**0.5), 2)
    source, target = (1 - torch.eye(len(places))).nonzero().T
    cost = (places[source] - places[target]).norm(dim=1) * (1 + torch.rand(len(source)))
    return partial(tasks.fit_distances, source, target, cost, steps=None if costs > 100 else 2)


def polytope(points: int) -> Work:
    x = torch.randn(max(8, points), 2)
    return partial(tasks.fit_polytope, x, x.abs().sum(1))


def hull(points: int) -> Work:
    return partial(HullDataModule, dim=5, train_size=1, test_size=points)


def features(device: str) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """Each with its usual size. Only the limits and the metrics use the device."""
    relative, distortion = diagnostics.RelativeError, diagnostics.Distortion
    triangles = diagnostics.TriangleViolations
    limits = {
        "SGD with ParameterNormMonitor": callbacks.ParameterNormMonitor,
        "SGD with a relative MaxNorm": partial(callbacks.MaxNorm, 0.9, relative=True),
        "SGD with MaxNorm in 4 blocks": partial(callbacks.MaxNorm, 1.0, per="tensor", blocks=4),
        "SGD with MaxNorm around the start": partial(callbacks.MaxNorm, 0.005, **AROUND_THE_START),
        "SGD with NormBudget around the start": partial(
            callbacks.NormBudget, 0.005, **AROUND_THE_START
        ),
        "SGD with NormPenalty around the start": partial(
            callbacks.NormPenalty, 0.1, center="initial"
        ),
        "SGD with Lipschitz": partial(callbacks.Lipschitz, 1.0),
    }
    return {
        **{
            f"{name}, weights": (1_000_000, partial(weight_step, make, device))
            for name, make in limits.items()
        },
        "RelativeError, pairs": (100_000, partial(metric, relative, 2, device)),
        "Distortion, pairs": (100_000, partial(metric, distortion, 2, device)),
        "TriangleViolations, triples": (100_000, partial(metric, triangles, 3, device)),
        "check_axioms of an IQE, features": (64, lambda n: partial(tn.check_axioms, tn.IQE(n))),
        "HullDataModule in 5D, points": (5000, hull),
        "GraphDataModule.from_csv, edges": (50_000, edge_list),
        "GraphDataModule.from_edges, edges": (50_000, edge_columns),
        "fit_distances, observed costs": (10_000, observed_table),
        "fit_polytope, points": (100, polytope),
        "GraphDataModule.setup, nodes": (10_000, graph),
        "contour_figure, panels": (6, figure),
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    steps_of_a_tiny_model(2 if args.quick else 200, args.device)
    table("Other features", "feature, unit of size", "size", "time", "at ten times the size")
    for name, (usual, make) in features(args.device).items():
        size = max(1, usual // 500) if args.quick else usual
        times = []
        for work in (make(size), make(size if args.quick else 10 * size)):
            first = once(work)
            times.append(first if first > 0.5 else race(work, seconds=0.05)[0])
        row(name, f"{size:,}", *map(ms, times))
    if not args.quick:
        print(f"\n`import torch_normnets` adds {ms(import_time())} to `import torch`.")


if __name__ == "__main__":
    main()

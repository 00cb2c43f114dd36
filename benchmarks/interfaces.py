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
from torch_normnets import callbacks, diagnostics
from torch_normnets.constraints import Ball, Sphere
from torch_normnets.datamodules import GraphDataModule, HullDataModule

Work = Callable[[], object]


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
        "+ DualAscent": fit(callbacks.DualAscent()),
        "plain loop alone": loop(""),
        "+ constrain": loop("constrain"),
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


def hull(points: int) -> Work:
    return partial(HullDataModule, dim=5, train_size=1, test_size=points)


def features(device: str) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """Each with its usual size. All but the metrics run on the CPU whatever the device."""
    relative, distortion = diagnostics.RelativeError, diagnostics.Distortion
    triangles = diagnostics.TriangleViolations
    return {
        "RelativeError, pairs": (100_000, partial(metric, relative, 2, device)),
        "Distortion, pairs": (100_000, partial(metric, distortion, 2, device)),
        "TriangleViolations, triples": (100_000, partial(metric, triangles, 3, device)),
        "check_axioms of an IQE, features": (64, lambda n: partial(tn.check_axioms, tn.IQE(n))),
        "HullDataModule in 5D, points": (5000, hull),
        "GraphDataModule.from_csv, edges": (50_000, edge_list),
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

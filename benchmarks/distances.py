"""Distances beside torchqmet: speed, memory and nearest neighbours."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_normnets as tn
from benchmarks import torchqmet_twins as twins
from benchmarks.timing import (
    geometric_mean,
    ms,
    once,
    parser,
    peak_megabytes,
    peer,
    race,
    ratio,
    row,
    table,
)

Call = Callable[[Tensor, Tensor], Tensor]


def blocked(twin: Call, rows: int) -> Call:
    return lambda x, y: torch.cat([twin(part[:, None], y) for part in x.split(rows)])


def job(call: Call, x: Tensor, y: Tensor, backward: bool) -> Callable[[], None]:
    def run() -> None:
        with torch.set_grad_enabled(backward):
            result = call(x.detach().requires_grad_(backward), y.detach().requires_grad_(backward))
            if backward:
                result.sum().backward()

    return run


def best_blocking(twin: Call, x: Tensor, y: Tensor, backward: bool) -> Call:
    """The peer's quickest way to all pairs: blocks of rows, up to plain broadcasting."""
    job(blocked(twin, 1), x[:4], y, backward)()  # TorchScript optimises on its first calls
    costs: dict[int, float] = {}
    for rows in (size for size in (2, 8, 32, 128, len(x)) if size <= len(x)):
        sample = x[: max(rows, 8)]
        costs[rows] = race(job(blocked(twin, rows), sample, y, backward), seconds=0)[0] / len(
            sample
        )
        if costs[rows] > 1.3 * min(costs.values()):
            break  # out of the cache; larger blocks only get slower
    return blocked(twin, min(costs, key=costs.__getitem__))


def speed(
    torchqmet: ModuleType | None,
    names: Sequence[str],
    cells: Sequence[tuple[int, int]],
    work: str,
    device: str,
) -> None:
    backward, paired = "backward" in work, work.startswith("Paired")
    labels = [f"F={features}, N={size}" for features, size in cells]
    table(f"{work}: our time, and speed-up over torchqmet", "head", *labels, "geometric mean")
    means = []
    for name in names:
        results = []
        for features, size in cells:
            head = twins.ours(name, features)
            twin = torchqmet and twins.theirs(torchqmet, name, head).to(device)
            x, y = torch.randn(2, size, features, device=device)
            calls: list[Call] = [head.to(device) if paired else head.to(device).pairwise]
            if twin is not None:
                calls.append(twin if paired else best_blocking(twin, x, y, backward))
            results.append(race(*(job(call, x, y, backward) for call in calls)))
        if torchqmet:
            means.append(geometric_mean(theirs / ours for ours, theirs in results))
        mean = f"{means[-1]:.1f}x" if means else ""
        row(name, *(f"{ms(times[0])} {ratio(times)}" for times in results), mean)
    if means:
        row("all", *[""] * len(cells), f"{geometric_mean(means):.1f}x")


def compiled(torchqmet: ModuleType | None, names: Sequence[str], size: int, device: str) -> None:
    title = f"All pairs, forward, F=128, N={size}, with torch.compile"
    table(title, "head", "ours", "ours compiled", "torchqmet compiled")
    for name in names:
        torch.compiler.reset()
        head = twins.ours(name, 128)
        twin = torchqmet and twins.theirs(torchqmet, name, head).to(device)
        x, y = torch.randn(2, size, 128, device=device)
        calls = [head.to(device).pairwise, torch.compile(head.pairwise, fullgraph=True)]
        if twin is not None:
            calls.append(best_blocking(torch.compile(twin, dynamic=False), x, y, False))
        jobs = [job(call, x, y, False) for call in calls]
        for warm_up in jobs:
            warm_up()
        row(name, *map(ms, race(*jobs)))


def training_pass(name: str, size: int, way: str) -> Callable[[], None]:
    head = twins.ours(name, 128)
    call = head.pairwise
    if way != "ours":
        twin = twins.theirs(peer("torchqmet"), name, head)
        call = blocked(partial(checkpoint, twin, use_reentrant=way == "reentrant"), 8)
    x, y = torch.randn(2, size, 128)
    job(call, x[:8], y[:8], backward=True)()
    return job(call, x, y, backward=True)


def memory(torchqmet: ModuleType | None, names: Sequence[str], size: int) -> None:
    title = f"All pairs, forward and backward, F=128, N={size}: peak memory on the CPU"
    table(title, "head", "ours", "torchqmet with `torch.utils.checkpoint`", "saving")
    for name in names:
        peaks = [peak_megabytes(training_pass, name, size, "ours")]
        if torchqmet:
            ways = ("reentrant", "not reentrant")  # the better of checkpoint's two forms
            peaks.append(min(peak_megabytes(training_pass, name, size, way) for way in ways))
        row(name, *(f"{peak:,.0f} MB" for peak in peaks), ratio(peaks))


@torch.no_grad()
def mahalanobis(cells: Sequence[tuple[int, int]], device: str) -> None:
    table("Mahalanobis, all pairs", "F, N", "ours", "exact cdist on projected points", "speed-up")
    for features, size in cells:
        head = tn.NormDistance(tn.MahalanobisNorm(features, device=device))
        x, y = torch.randn(2, size, features, device=device)
        times = race(partial(head.pairwise, x, y), partial(exact_cdist, head.norm.weight, x, y))
        row(f"{features}, {size}", *map(ms, times), ratio(times))


def exact_cdist(weight: nn.Parameter, x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x @ weight.T, y @ weight.T, compute_mode="donot_use_mm_for_euclid_dist")


def search(name: str, queries: int, gallery: int, device: str = "cpu") -> Callable[[], object]:
    head = twins.ours(name, 128).to(device)
    x, y = torch.randn(queries, 128, device=device), torch.randn(gallery, 128, device=device)
    return partial(head.topk, x, y, k=10)


def nearest(names: Sequence[str], queries: int, gallery: int, device: str) -> None:
    sizes = (gallery // 10, gallery)
    labels = [f"time in {size:,}" for size in sizes]
    table(f"Top 10 of {queries:,} queries, F=128", "head", *labels, f"CPU memory in {gallery:,}")
    for name in names:
        times = [once(search(name, queries, size, device)) for size in sizes]
        row(name, *map(ms, times), f"{peak_megabytes(search, name, queries, gallery):.0f} MB")


def main(argv: Sequence[str] | None = None) -> None:
    parts = ("forward", "backward", "paired", "mahalanobis", "memory", "topk", "compile")
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options.add_argument("--heads", nargs="+", choices=twins.HEADS, default=twins.HEADS)
    args = options.parse_args(argv)
    torch.manual_seed(0)
    torchqmet, names, device = peer("torchqmet"), args.heads, args.device
    grid = [(16, 64), (16, 512), (128, 64), (128, 512), (512, 64), (512, 256)]
    batches = list(product((16, 128, 512), (256, 4096)))
    if args.quick:
        grid = batches = [(16, 8)]
    small = 100 if args.quick else 1
    runs = {
        "forward": partial(speed, torchqmet, names, grid, "All pairs, forward", device),
        "backward": partial(speed, torchqmet, names, grid, "All pairs, with backward", device),
        "paired": partial(speed, torchqmet, names, batches, "Paired, with backward", device),
        "mahalanobis": partial(mahalanobis, grid, device),
        "memory": partial(memory, torchqmet, names, 1024 // small),
        "topk": partial(nearest, names, 200 // small, 100_000 // small, device),
        "compile": partial(compiled, torchqmet, names, 512 // small, device),
    }
    for part in args.parts:
        runs[part]()


if __name__ == "__main__":
    main()

"""`d.index(gallery)` beside `d.topk`: the share of the work that is left, and the time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_normnets as tn
from benchmarks import wordnet
from benchmarks.timing import ms, once, parser, race, ratio, row, table
from benchmarks.torchqmet_twins import HEADS, ours

FEATURES, BATCH = 128, 64


def encoded(dimensions: int | None, count: int) -> Tensor:
    """Normal points through an untrained network; or, for `None`, normal in every feature."""
    if dimensions is None:
        return torch.randn(count, FEATURES)
    encoder = nn.Sequential(nn.Linear(dimensions, 128), nn.ReLU(), nn.Linear(128, FEATURES))
    return encoder(torch.randn(count, dimensions))


def pairs_measured(head: tn.Distance, work: Callable[[], object]) -> int:
    """Every pair passes through the pooling once, whichever way it is computed."""
    counts: list[int] = []
    pooling = getattr(head, "norm", head).pooling
    with pooling.register_forward_hook(lambda _, __, costs: counts.append(costs.numel())):
        work()
    return sum(counts)


def searches(title: str, points: Tensor, names: Sequence[str], timed: bool) -> None:
    queries, gallery = points.tensor_split([min(BATCH, len(points) // 2)])
    columns = ["pairs measured, from", "to", "answers equal"]
    if timed:
        columns += ["build", "one query", f"{len(queries)} queries", "one, to", "batch, to"]
    table(f"{title}: top 10 of {len(gallery):,} rows", "head", *columns)
    for name in names:
        torch.manual_seed(0)
        head, built = ours(name, points.shape[1]).to(points.device), []
        build = once(lambda head=head, built=built: built.append(head.index(gallery)))
        shares, equal, times = [], True, []
        for direction in ("from", "to"):
            search = partial(built[0].topk, direction=direction)
            plain = partial(head.topk, y=gallery, direction=direction)
            some = queries[:20]
            shares.append(pairs_measured(head, partial(search, some)) / len(some) / len(gallery))
            equal &= all(map(torch.equal, search(some), plain(some)))
            if timed:
                # Queries differ in how much they rule out, so time several, one by one.
                singles = [race(partial(search, q), seconds=0.01)[0] for q in some.split(1)]
                times.append([sum(singles) / len(singles), race(partial(plain, some[:1]))[0]])
                times.append([race(partial(search, queries))[0], once(partial(plain, queries))])
        cells = [ms(build), *(f"{ms(pair[0])} {ratio(pair)}" for pair in times)] if timed else []
        row(name, *(f"{share:.1%}" for share in shares), "yes" if equal else "NO", *cells)


def builds(names: Sequence[str], sizes: Sequence[int], device: str) -> None:
    table("Time to build, from 4 dimensions", "head", *(f"{size:,} rows" for size in sizes))
    points = encoded(4, max(sizes)).to(device)
    for name in names:
        head = ours(name, FEATURES).to(device)
        row(name, *(ms(once(partial(head.index, points[:size]))) for size in sizes))


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    data = {"4d": 4, "8d": 8, "unstructured": None}
    parts = (*data, "sentences", "build")
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options.add_argument(
        "--heads", nargs="+", choices=HEADS, default=("IQE", "PQE", "MRN", "Deep", "Wide")
    )
    options.add_argument("--wordnet", type=Path, help="WordNet 3.0's data.noun, for the sentences")
    options.add_argument("--untimed", action="store_true", help="only count the pairs")
    args = options.parse_args(argv)
    size, names = (1000, args.heads[:1]) if args.quick else (100_000, args.heads)
    for part in args.parts[:1] if args.quick else args.parts:
        torch.manual_seed(0)
        if part == "build":
            builds(names, (size // 10, size, 10 * size), args.device)
        elif part in data:
            points = encoded(data[part], BATCH + size).to(args.device)
            searches(f"{part}, F={FEATURES}", points, names, not args.untimed)
        elif args.wordnet is None:
            print("\nThe sentences are left out, as --wordnet was not given.")
        else:
            points = wordnet.load(args.wordnet, "organism")[0].to(args.device)
            points = points[torch.randperm(len(points))]
            searches("Sentence embeddings, F=384", points, names, not args.untimed)


if __name__ == "__main__":
    main()

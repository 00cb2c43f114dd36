"""Every head and option through every call, at sizes that nothing was tuned to."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

import torch_normnets as tn
from benchmarks.distances import job
from benchmarks.timing import ms, parser, race, row, table
from benchmarks.torchqmet_twins import HEADS, ours

FEATURES = 48
OTHERS: dict[str, Callable[[int], tn.Distance]] = {
    "Mahalanobis": lambda n: tn.NormDistance(tn.MahalanobisNorm(n)),
    "Polyhedral": lambda n: tn.NormDistance(tn.PolyhedralNorm(n)),
    "Deep, maxrelu": lambda n: tn.NormDistance(tn.DeepNorm(n, activation="maxrelu")),
    "MRN, no networks": tn.MRN,
    "IQE, components of 1": partial(tn.IQE, component_size=1),
    "IQE, symmetric and definite": partial(tn.IQE, symmetric=True, definite=True),
}


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.manual_seed(0)
    sizes = {"paired": (30, 3_000, 30_000), "pairwise": (30, 300, 950), "topk": (3_000, 30_000)}
    if args.quick:
        sizes = dict.fromkeys(sizes, (10,))
    columns = [(call, size) for call, some in sizes.items() for size in some]
    table(
        f"F={FEATURES}. `paired` and `pairwise` include backward; `topk` has 100 queries and k=10.",
        *("head", *(f"{call} {size:,}" for call, size in columns)),
    )
    for name, make in ({name: partial(ours, name) for name in HEADS} | OTHERS).items():
        head, times = make(FEATURES).to(args.device), []
        for call, size in columns:
            x, y = torch.randn(2, size, FEATURES, device=args.device)
            if call == "topk":
                work = job(head.topk, x[:100], y, backward=False)
            else:
                work = job(head if call == "paired" else head.pairwise, x, y, backward=True)
            times += race(work, seconds=0 if args.quick else 0.1)
        row(name, *map(ms, times))


if __name__ == "__main__":
    main()

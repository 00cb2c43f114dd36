"""Which head to choose: four kinds of task at three widths, beside Euclid and torchqmet."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import torch_normnets as tn
from benchmarks import units, wordnet
from benchmarks.timing import parser, peer, row, table
from benchmarks.units import Make

BATCH = 32


class Euclidean(tn.Distance):
    """It has the gain of every head, which serves as a learned temperature."""

    def components(self, x: Tensor, y: Tensor) -> Tensor:
        return (y - x).norm(dim=-1, keepdim=True)


HEADS: dict[str, Make] = {
    "Euclidean": Euclidean,
    "IQE": tn.IQE,
    "IQE, components of 1": partial(tn.IQE, component_size=1),
    "PQE": tn.PQE,
    "MRN": tn.MRN,
    "MRN, hidden=176": units.OURS["MRN"],
    "Polyhedral": lambda n: tn.NormDistance(tn.PolyhedralNorm(n)),
    "Deep": units.OURS["Deep"],
    "Wide": units.OURS["Wide"],
}


def all_pairs(head: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    if isinstance(head, tn.Distance):
        return head.pairwise(x, y)
    return torch.cat([head(rows[:, None], y) for rows in x.split(BATCH)])


def train(loss: Callable[[], Tensor], steps: int, *rates: tuple[nn.Module, float]) -> None:
    optimizer = torch.optim.Adam([{"params": m.parameters(), "lr": lr} for m, lr in rates])
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def regression(make: Make, features: int, steps: int) -> float:
    return 100 * units.error(make, "machines", 10, steps=steps, features=features)


def critic(make: Make, features: int, steps: int) -> float:
    """InfoNCE between a state and where a current and noise have carried it some time later."""

    def loss(size: int = BATCH) -> Tensor:
        state, time = 2 * torch.rand(size, 4) - 1, torch.empty(size, 1).exponential_()
        current = 0.3 + 0.4 * (2 * state.roll(1, 1)).sin()
        goal = state + time * current + 0.1 * time.sqrt() * torch.randn(size, 4)
        logits = -all_pairs(head, encoder(state), encoder(goal))
        return cross_entropy(logits, torch.arange(size))

    encoder = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, features))
    head = make(features)
    train(loss, steps, (encoder, 1e-3), (head, 1e-3))
    torch.manual_seed(1)
    with torch.no_grad():
        return sum(loss().item() for _ in range(steps // 10 + 1)) / (steps // 10 + 1)


def road_costs(nodes: int = 200) -> Tensor:
    """Shortest paths on random roads, each to a near node, with another speed each way."""
    rng = np.random.default_rng(0)
    places = rng.random((nodes, 2))
    lengths = np.linalg.norm(places[:, None] - places, axis=-1)
    near = lengths <= np.sort(lengths)[:, 6:7]
    costs = shortest_path((near | near.T) * lengths * rng.choice([1, 5], lengths.shape))
    return torch.from_numpy(100 * costs).float()


def free_embeddings(make: Make, features: int, steps: int, spread: float = 0.01) -> float:
    costs = road_costs()
    pairs = (costs > 0).nonzero()
    held_out, known = pairs[torch.randperm(len(pairs))].tensor_split([len(pairs) // 10])
    nodes, head = nn.Embedding(len(costs), features), make(features)
    nodes.weight.data *= spread

    def errors(some: Tensor) -> Tensor:
        return head(*nodes(some.T)) - costs[some.unbind(1)]

    def loss() -> Tensor:
        return errors(known[torch.randint(len(known), (256,))]).square().mean()

    train(loss, steps, (nodes, 0.02), (head, 1e-3))
    with torch.no_grad():
        return 100 * (errors(held_out).abs() / costs[held_out.unbind(1)]).mean().item()


def hierarchy(make: Make, features: int, steps: int, vectors: Tensor, links: Tensor) -> float:
    """The mean average precision with which unseen leaves rank their ancestors among all nodes."""
    is_above = torch.zeros(len(vectors), len(vectors), dtype=torch.bool)
    is_above[links.unbind(1)] = True
    leaves = (is_above.any(1) & ~is_above.any(0)).nonzero()[:, 0]
    unseen = leaves[torch.randperm(len(leaves))[:100]]
    seen = torch.arange(len(vectors))[~torch.isin(torch.arange(len(vectors)), unseen)]
    links = links[torch.isin(links[:, 0], seen)]
    encoder, head = nn.Linear(vectors.shape[1], features), make(features)

    def loss() -> Tensor:
        node, above = links[torch.randint(len(links), (BATCH,))].T
        others = seen[torch.randint(len(seen), (BATCH,))]
        x, y, z = encoder(vectors[torch.stack([node, above, others])])
        excused = is_above[node][:, others] | (node[:, None] == others)
        wrong = all_pairs(head, x, z).masked_fill(excused, torch.inf)
        return -(-torch.cat([head(x, y)[:, None], wrong], 1)).log_softmax(1)[:, 0].mean()

    train(loss, steps, (encoder, 1e-3), (head, 1e-3))
    with torch.no_grad():
        order = all_pairs(head, encoder(vectors[unseen]), encoder(vectors[seen])).argsort(1)
    hits = is_above[unseen][:, seen].gather(1, order)
    precision = hits.cumsum(1) / torch.arange(1, len(seen) + 1)
    return 100 * ((precision * hits).sum(1) / hits.sum(1)).mean().item()


def iqe_starts(steps: int) -> None:
    """Why `IQE` stalls on free embeddings: few of a component's features have a gradient."""
    columns = ("features with a gradient", "error from torch's start", "from 100 times smaller")
    table("graph, F=128: IQE by the size of its components", "size", *columns)
    for size in (16, 4, 1):
        make = partial(tn.IQE, component_size=size)
        torch.manual_seed(0)
        x, y = torch.randn(2, 256, 128).unbind()
        (grad,) = torch.autograd.grad(make(128)(x, y.requires_grad_()).sum(), y)
        errors = [
            (torch.manual_seed(0), free_embeddings(make, 128, steps, s))[1] for s in (1, 0.01)
        ]
        row(size, f"{(grad != 0).float().mean():.0%}", *(f"{error:.0f}%" for error in errors))


def main(argv: Sequence[str] | None = None) -> None:
    tasks: dict[str, tuple[str, Callable[..., float]]] = {
        "regression": ("squared error over variance, %", regression),
        "critic": ("InfoNCE loss among 32 goals", critic),
        "graph": ("mean relative error, %", free_embeddings),
        "hierarchy": ("mean average precision, %", hierarchy),
    }
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="*", choices=tasks, default=tasks)
    options.add_argument("--wordnet", type=Path, help="WordNet 3.0's data.noun")
    args = options.parse_args(argv)
    peers = units.theirs(peer("torchqmet"))
    # Its Wide Norm would take longer than all the others together.
    heads = HEADS | {f"torchqmet {name}": make for name, make in peers.items() if name != "Wide"}
    widths, steps = ((16,), 1) if args.quick else ((16, 128, 512), 1000)
    for name in args.tasks:
        measure, task = tasks[name]
        if name == "hierarchy":
            if args.wordnet is None:
                print("\nThe hierarchy is left out, as --wordnet was not given.")
                continue
            vectors, links = wordnet.load(args.wordnet, "animal")
            task = partial(task, vectors=vectors, links=links)
        table(f"{name}: {measure}", "head", *(f"F={width}" for width in widths))
        for label, make in heads.items():
            scores = [(torch.manual_seed(0), task(make, width, steps))[1] for width in widths]
            row(label, *(f"{score:.3g}" for score in scores))
    iqe_starts(steps)


if __name__ == "__main__":
    main()

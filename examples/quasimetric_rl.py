"""Quasimetric RL (Wang, Torralba, Isola and Zhang, 2023) in a grid world with one-way doors.

From single transitions alone, it pushes all distances up while a Lagrange constraint keeps each
observed step at a cost of 1. The largest quasimetric that allows is the shortest-path distance.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from matplotlib.figure import Figure
from scipy import sparse
from scipy.sparse.csgraph import shortest_path
from torch import Tensor, nn

from torch_normnets import IQE, LagrangeConstraint
from torch_normnets.callbacks import DualAscent

EPSILON = 0.25
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


def make_world(rooms: int, seed: int, room_size: int = 4) -> Tensor:
    """The next state `[states, 4]` for each move. Next rooms share a door, often one-way."""
    rng, side = np.random.default_rng(seed), rooms * room_size
    doors = set()
    for row, column, (down, right) in product(range(rooms), range(rooms), MOVES[:2]):
        along_wall, last = int(rng.integers(room_size)), room_size - 1
        inside = (last, along_wall) if down else (along_wall, last)
        near = (row * room_size + inside[0], column * room_size + inside[1])
        far = (near[0] + down, near[1] + right)
        doors |= [{(near, far)}, {(far, near)}, {(near, far), (far, near)}][rng.integers(3)]

    def after(cell: tuple[int, int], move: tuple[int, int]) -> int:
        new = (cell[0] + move[0], cell[1] + move[1])
        same_room = all(a // room_size == b // room_size for a, b in zip(cell, new, strict=True))
        row, column = new if same_room or ((cell, new) in doors and max(new) < side) else cell
        return row * side + column

    return torch.tensor([[after(divmod(s, side), move) for move in MOVES] for s in range(side**2)])


class QuasimetricRL(L.LightningModule):
    def __init__(self, states: int, horizon: float) -> None:
        super().__init__()
        self.encoder = nn.Embedding(states, 256)
        self.distance = IQE(256, component_size=1, learn_gain=False)  # a step sets the unit
        nn.init.normal_(self.encoder.weight, std=0.1)
        self.step_cost = LagrangeConstraint(max_value=EPSILON**2)
        self.horizon = horizon

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        state, following = map(self.encoder, batch)
        to_goals = self.distance.pairwise(state[:56], following[-56:])
        spread = nn.functional.softplus(self.horizon - to_goals, beta=0.03).mean()
        overshoot = (self.distance(state, following) - 1).relu().square().mean()
        return spread + self.step_cost(overshoot)

    def configure_optimizers(self) -> object:
        # At the encoder's rate the pooling would turn into a maximum at once, and starve features.
        slow = {"params": self.distance.parameters(), "lr": 3e-3}
        optimizer = torch.optim.Adam([{"params": self.encoder.parameters()}, slow], 0.2, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def transitions(world: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Every (state, next state), in a new order each time."""
    while True:
        order = torch.randperm(world.numel())
        yield order // len(MOVES), world.flatten()[order]


def true_distances(world: Tensor) -> Tensor:
    ends = np.arange(len(world), dtype=np.int32).repeat(4), world.flatten().int().numpy()
    links = sparse.coo_array((np.ones(world.numel()), ends)).tocsr()
    return torch.from_numpy(shortest_path(links, unweighted=True)).float()


def greedy_steps(world: Tensor, learned: Tensor) -> Tensor:
    """Steps from each start to each goal, always moving to the successor that seems nearest."""
    goals = torch.arange(len(world))
    states, steps = goals[:, None].expand_as(learned), torch.zeros_like(learned)
    hits_a_wall = world == goals[:, None]
    outlook = learned[world].masked_fill(hits_a_wall[..., None], torch.inf)
    policy = world.gather(1, outlook.argmin(1))  # [state, goal]
    for _ in range(len(world)):
        under_way = states != goals
        states, steps = policy.gather(0, states).where(under_way, states), steps + under_way
    return steps.where(states == goals, torch.inf)


def main(argv: Sequence[str] | None = None) -> list[tuple[float, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("outputs/quasimetric_rl"), help="for the picture and logs"
    )
    parser.add_argument(
        "--layouts", type=int, nargs="+", default=[7, 8, 9], help="seeds of the worlds"
    )
    parser.add_argument("--rooms", type=int, default=3, help="along each side")
    parser.add_argument("--steps", type=int, default=6000, help="of Adam")
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")

    figure = Figure(figsize=(3.6 * len(args.layouts), 3.6), layout="constrained")
    results = []
    for seed, axes in zip(
        args.layouts, figure.subplots(1, len(args.layouts), squeeze=False)[0], strict=True
    ):
        torch.manual_seed(seed)
        world = make_world(args.rooms, seed)
        model = QuasimetricRL(len(world), horizon=6 * len(world) ** 0.5)
        L.Trainer(
            accelerator="cpu",
            max_steps=args.steps,
            callbacks=[DualAscent(), TQDMProgressBar(refresh_rate=100)],
            default_root_dir=args.out,
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(model, transitions(world))

        with torch.no_grad():
            learned = model.distance.pairwise(model.encoder.weight)
        truth, taken = true_distances(world), greedy_steps(world, learned)
        reachable = truth.isfinite() & (truth > 0)
        reached = reachable & taken.isfinite()
        success = (reached.sum() / reachable.sum()).item()
        detour = (taken / truth)[reached].mean().item() - 1
        results.append((success, detour))
        print(f"Layout {seed}: {success:.1%} of reachable goals, on paths {detour:.1%} too long")
        axes.plot(truth[reachable], learned[reachable], ".", markersize=2, alpha=0.2)
        axes.axline((0, 0), slope=1, color="k", linewidth=0.8)
        axes.set(title=f"Layout {seed}", xlabel="shortest path", ylabel="learned distance")
    figure.savefig(args.out / "distances.png", dpi=110)
    print(f"Saved {args.out / 'distances.png'}")
    return results


if __name__ == "__main__":
    main()

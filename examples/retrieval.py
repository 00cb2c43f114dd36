"""A learned distance in a pytorch-metric-learning loss, and `topk` for recall, on digits."""

import argparse
from collections.abc import Sequence

import torch
from pytorch_metric_learning import distances, losses
from sklearn.datasets import load_digits
from torch import Tensor, nn

from torch_normnets import Distance, NormDistance, WideNorm


class HeadDistance(distances.BaseDistance):
    """The whole adapter. The loss holds it, so `loss.parameters()` includes the head's."""

    def __init__(self, head: Distance) -> None:
        super().__init__(normalize_embeddings=False)
        self.head = head

    def compute_mat(self, query: Tensor, reference: Tensor) -> Tensor:
        return self.head.pairwise(query, reference)

    def pairwise_distance(self, query: Tensor, reference: Tensor) -> Tensor:
        return self.head(query, reference)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400, help="of Adam")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16).float(), torch.tensor(labels)
    gallery, queries = torch.randperm(len(x)).split(1400)

    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
    head = NormDistance(WideNorm(8, components=8, component_size=8, symmetric=True))
    loss = losses.TripletMarginLoss(margin=0.5, distance=HeadDistance(head))

    @torch.no_grad()
    def recall_at_1() -> float:
        nearest = head.topk(encoder(x[queries]), encoder(x[gallery]), k=1).indices[:, 0]
        return (y[gallery][nearest] == y[queries]).float().mean().item()

    before = recall_at_1()
    optimizer = torch.optim.Adam([*encoder.parameters(), *loss.parameters()], lr=3e-3)
    for rows in gallery[torch.randint(len(gallery), (args.steps, 64))]:
        optimizer.zero_grad()
        loss(encoder(x[rows]), y[rows]).backward()
        optimizer.step()
    after = recall_at_1()
    print(
        f"Recall@1 of {len(queries)} unseen digits: {before:.1%} before training, {after:.1%} after"
    )
    return before, after


if __name__ == "__main__":
    main()

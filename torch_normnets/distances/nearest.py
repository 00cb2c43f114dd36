"""Nearest neighbours without the full table of distances."""

from collections.abc import Callable

import torch
from torch import Tensor

TILE_QUERIES = 1024
TILE_GALLERY = 4096


@torch.no_grad()
def nearest(
    table: Callable[[Tensor, Tensor], Tensor], queries: Tensor, gallery: Tensor, k: int
) -> Tensor:
    """Indices `[B, N, k]` of each query's `k` smallest entries in `table(queries, gallery)`."""
    width = max(TILE_GALLERY, k)

    def search(queries: Tensor, gallery: Tensor) -> Tensor:
        values = queries.new_empty(*queries.shape[:2], 0)
        indices = values.long()
        for number, part in enumerate(gallery.split(width, dim=1)):
            new, where = table(queries, part).topk(min(k, part.shape[1]), largest=False)
            values, kept = torch.cat([values, new], -1).topk(k, largest=False)
            indices = torch.cat([indices, where + number * width], -1).gather(-1, kept)
        return indices

    pairs = min(queries.shape[1], TILE_QUERIES) * min(gallery.shape[1], width)
    batches = max(1, TILE_QUERIES * TILE_GALLERY // max(1, pairs))
    return torch.cat(
        [
            torch.cat([search(rows, points) for rows in some.split(TILE_QUERIES, dim=1)], dim=1)
            for some, points in zip(queries.split(batches), gallery.split(batches), strict=True)
        ]
    )

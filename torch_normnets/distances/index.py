"""A gallery that is prepared once for many searches."""

from typing import Any

import torch
from torch import Tensor

from torch_normnets.all_pairs.nearest import Direction, Neighbours, checked_search, ranked
from torch_normnets.all_pairs.replica import tensors_of
from torch_normnets.all_pairs.search import Search
from torch_normnets.norms.modes import own_precision


class Index:
    """What `Distance.index(gallery)` returns: `topk`'s answers, without measuring most rows.

    It keeps a copy of the gallery and of the head's weights, and refuses to answer once those
    weights have changed.
    """

    def __init__(self, head: Any, gallery: Tensor) -> None:
        self.head = head
        self._build(gallery, None)

    @classmethod
    def from_state_dict(cls, head: Any, state: dict[str, Tensor]) -> "Index":
        """The index that `state_dict` saved, for a head with the weights that it had then."""
        index = cls.__new__(cls)
        index.head = head
        index.load_state_dict(state)
        return index

    def __len__(self) -> int:
        return len(self._search.gallery.points)

    def topk(self, queries: Tensor, k: int = 10, *, direction: Direction = "from") -> Neighbours:
        """`head.topk(queries, gallery, k, direction=direction)`, for queries `[..., N, F]`."""
        if not _are_equal(list(tensors_of(self.head)), self._weights):
            raise RuntimeError(
                f"The weights of this {type(self.head).__name__} have changed or moved since "
                "its index was built. Build it again with index(gallery)."
            )
        kernel, gallery = self._search.kernel, self._search.gallery.points[None]
        rows = self._checked(queries).flatten(0, -2)[None]
        reverse = checked_search(rows, gallery, k, direction)
        with own_precision(rows):
            candidates = self._search.shortlist(rows[0], k, reverse)[None]
            found = ranked(kernel, rows, gallery, candidates, k, reverse)
        return Neighbours(*(part.reshape(*queries.shape[:-1], k) for part in found))

    def state_dict(self) -> dict[str, Tensor]:
        """The gallery, its grouping into cells, and the head's state when the index was built."""
        gallery = self._search.gallery
        return {"gallery": gallery.points, "order": gallery.order, **self._head_state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Become the saved index. The gallery is embedded again, on the head's device."""
        if not {"gallery", "order"} <= state.keys():
            raise ValueError('This is no state dict of an index: it lacks "gallery" or "order".')
        now = _state_of(self.head)
        saved = {key: value for key, value in state.items() if key.startswith("head.")}
        if now.keys() != saved.keys() or not _are_equal(
            [saved[key].cpu() for key in now], [value.cpu() for value in now.values()]
        ):
            raise RuntimeError(
                "This index was built for a head with other weights or options. Load that head's "
                "state dict first, or build a new index."
            )
        device = next(tensors_of(self.head), state["gallery"]).device
        gallery, order = state["gallery"].to(device), state["order"].to(device)
        if not torch.equal(order.sort().values, torch.arange(len(gallery), device=device)):
            raise ValueError('The "order" of this index does not fit its gallery. Build it again.')
        self._build(gallery, order.clone())

    def _build(self, gallery: Tensor, order: Tensor | None) -> None:
        gallery = self.head._checked(gallery)
        if gallery.ndim != 2 or len(gallery) == 0:
            raise ValueError(
                f"An index needs a gallery [M, {self.head.in_features}] with at least one row, but "
                f"got the shape {list(gallery.shape)}."
            )
        with own_precision(gallery):
            self._search = Search(self.head._kernel(gallery), gallery.detach(), order)
        self._search.gallery.points = gallery.detach().clone()  # once its size has been checked
        # By value, as fused optimizers and edits of `.data` leave no other trace.
        self._weights = [tensor.detach().clone() for tensor in tensors_of(self.head)]
        self._head_state = _state_of(self.head)

    def _checked(self, queries: Tensor) -> Tensor:
        queries, dtype = self.head._checked(queries), self._search.gallery.points.dtype
        if queries.ndim < 2:
            raise ValueError(
                f"Expected queries [..., N, {self.head.in_features}], but got the shape "
                f"{list(queries.shape)}. Use x[None] for a single point."
            )
        if torch.promote_types(queries.dtype, dtype) != dtype:
            raise TypeError(
                f"The gallery is in {dtype}, but the queries are in {queries.dtype}. Convert them."
            )
        return queries.to(dtype)


def _state_of(head: Any) -> dict[str, Tensor]:
    state = head.state_dict(prefix="head.")
    return {key: value.clone() for key, value in state.items() if isinstance(value, Tensor)}


def _are_equal(some: list[Tensor], others: list[Tensor]) -> bool:
    return len(some) == len(others) and all(
        a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
        for a, b in zip(some, others, strict=True)
    )

"""The names of a graph's nodes, and columns of labels and costs as users hold them."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from torch_normnets.datamodules.graph import Costs, Nodes

Label = str | int


def label_text(label: Any) -> str:
    """One spelling for each label: 7, 7.0 and "7" agree, and so do the two ways to write ü."""
    if isinstance(label, str):
        return unicodedata.normalize("NFC", str(label))
    if hasattr(label, "tolist"):
        return label_text(label.tolist())
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def as_list(name: str, values: Any) -> list[Any]:
    """The items of a list, an array, a tensor or a DataFrame's column, as Python's own types."""
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a sequence with one item for each pair, not {values!r}.")
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must have one axis, but has shape {list(values.shape)}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def number_ends(source: Any, target: Any) -> tuple[list[str], Nodes]:
    """The labels in order of first appearance, and the node numbers `[2, E]` of the pairs."""
    sources, targets = as_list("source", source), as_list("target", target)
    if len(sources) != len(targets) or not sources:
        raise ValueError(
            f"source and target must list one or more pairs, but have {len(sources):,} and "
            f"{len(targets):,} items."
        )
    ends = [end for pair in zip(sources, targets, strict=True) for end in pair]
    names: dict[str, int] = {}
    numbers = {}
    for label in dict.fromkeys(ends):
        value = label.tolist() if hasattr(label, "tolist") else label
        whole = isinstance(value, Integral) or (isinstance(value, Real) and value % 1 == 0)
        if not (whole or (isinstance(value, (str, tuple)) and value)):
            row, side = divmod(next(i for i, end in enumerate(ends) if end is label), 2)
            raise ValueError(
                f"{('source', 'target')[side]}[{row}] is {label!r}, but labels are text or "
                "integers. Fill in or drop that row. pandas reads labels such as NA as missing "
                "unless it is given keep_default_na=False."
            )
        numbers[label] = names.setdefault(label_text(value), len(names))
    return list(names), np.fromiter(map(numbers.__getitem__, ends), np.int64).reshape(-1, 2).T


def read_costs(name: str, values: Any, count: int, *, gaps: bool = False) -> Costs:
    """One cost for each of `count` pairs. With `gaps`, NaN, None and inf may stand for no cost."""
    listed = as_list(name, values)
    if len(listed) != count:
        raise ValueError(f"{name} has {len(listed):,} items, but there are {count:,} pairs.")
    try:
        costs = np.array(listed, dtype=np.float64).reshape(count)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold one number for each pair: {error}.") from None
    for bad in np.flatnonzero((costs < 0) | ~(gaps | np.isfinite(costs)))[:1]:
        problem = "negative" if costs[bad] < 0 else "not a finite number"
        raise ValueError(
            f"{name}[{bad}] is {listed[bad]!r}, which is {problem}. Correct or drop it."
        )
    return costs


class Labels:
    """Finds node numbers by label. Without names, a node's label is its number."""

    def __init__(self, names: Iterable[Any] | None, size: int) -> None:
        self.size = size
        self.names = None if names is None else list(map(label_text, as_list("labels", names)))
        self._numbers: dict[Any, int] = {name: i for i, name in enumerate(self.names or ())}
        if self.names is not None and not len(self.names) == len(self._numbers) == size:
            raise ValueError(f"labels must give {size} different names, one for each node.")

    @classmethod
    def decode(cls, encoded: bytes, size: int) -> "Labels":
        return cls(json.loads(encoded), size)

    def encode(self) -> bytes:
        return json.dumps(self.names).encode()

    def is_one(self, labels: Any) -> bool:
        """Whether this is one label and not several. In networkx a tuple may name a node."""
        if isinstance(labels, (str, int)):
            return True
        if isinstance(labels, tuple):
            return str(labels) in self._numbers
        return not isinstance(labels, Iterable) or getattr(labels, "ndim", 1) == 0

    def number(self, label: Any) -> int:
        found = self._numbers.get(label)
        if found is not None:
            return found
        text = label_text(label)
        if self.names is None and text.isdecimal() and int(text) < self.size:
            found = int(text)
        elif (found := self._numbers.get(text)) is None:
            examples = self.names[:3] if self.names else f"0 to {self.size - 1}"
            raise KeyError(f"The graph has no node {text!r}. Its labels are like {examples}.")
        if isinstance(label, int):
            self._numbers[label] = found  # so that integers are found as quickly as text
        return found

    def numbers(self, labels: Any) -> Nodes:
        """The number of one label, or of each of several."""
        if self.is_one(labels):
            return np.array(self.number(labels))
        listed: Sequence[Any] = labels if isinstance(labels, list) else as_list("labels", labels)
        try:
            return np.fromiter(map(self._numbers.__getitem__, listed), np.int64, len(listed))
        except KeyError:
            return np.fromiter(map(self.number, listed), np.int64, len(listed))

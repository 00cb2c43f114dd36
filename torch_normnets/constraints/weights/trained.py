"""Which of the selected weights are being trained, and by which optimizer."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, is_

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torch_normnets.constraints.weights.groups import Groups, signature
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight


class TrainedWeights:
    """Follows a selection while layers are frozen, unfrozen or added.

    The lists that it returns are the same objects for as long as nothing changes, so callers can
    cache by identity.
    """

    def __init__(
        self, model: nn.Module, selection: Selection, place: Callable[[Sequence[Weight]], None]
    ) -> None:
        self.model, self.selection = model, selection
        self._place = place
        """Tells weights where they started, before they are grouped."""
        self.selected = selection.apply(model)
        self.trained: list[Weight] = []
        """Those that some optimizer trained when it was last seen."""
        self.scope: list[Weight] = []
        """Those, and any that were asked for by name."""
        self.sparse: list[Weight] = []
        """Of these, the embeddings whose gradients list only the rows that were used."""
        self.has_trained = False
        self._seen = set(map(id, model.parameters()))
        self._by_optimizer: dict[int, tuple[list[Tensor], list[bool], list[Weight]]] = {}
        self._groups: dict[object, Groups] = {}
        self._tensors = [weight.tensor for weight in self.selected]
        self._is_lazy = any(is_lazy(weight.tensor) for weight in self.selected)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Meet all the optimizers, before `toggle_optimizer` can make weights look frozen."""
        self._by_optimizer.clear()
        for optimizer in optimizers:
            self.of(optimizer)

    def of(self, optimizer: Optimizer) -> list[Weight]:
        """Those that `optimizer` trains now. A lazy weight joins once it has entries."""
        held = [*chain.from_iterable(group["params"] for group in optimizer.param_groups)]
        if cached := self._by_optimizer.get(id(optimizer)):
            is_same = len(held) == len(cached[0]) and all(map(is_, held, cached[0]))
            if is_same and cached[1] == self._thawed():
                return cached[2]
        members = set(map(id, held))
        if not self._seen.issuperset(members):
            self._seen.update(members)
            before = {id(weight.tensor): weight for weight in self.selected}
            self.selected = [before.get(id(w.tensor), w) for w in self.selection.apply(self.model)]
        self._tensors = [weight.tensor for weight in self.selected]
        thawed = self._thawed()
        mine = [
            weight
            for weight, moves in zip(self.selected, thawed, strict=True)
            if moves and not members.isdisjoint(map(id, weight.keys.values()))
        ]
        self._by_optimizer[id(optimizer)] = (held, thawed, mine)
        anyones = {weight for _, _, weights in self._by_optimizer.values() for weight in weights}
        trained = [weight for weight in self.selected if weight in anyones]
        self.has_trained |= bool(trained)
        if trained != self.trained or not self.scope:
            self.trained, self._groups = trained, {}
            named = {w for w in self.selected if w.named and not is_lazy(w.tensor)}
            self.scope = [
                weight for weight in self.selected if weight in anyones or weight in named
            ]
            self.sparse = [weight for weight in self.scope if weight.is_sparse and weight.axis == 0]
        return mine

    def moved_by(self, optimizer: Optimizer) -> list[Weight]:
        """The scope without the groups that only other optimizers train."""
        mine = self.of(optimizer)
        if len(mine) == len(self.trained) or self.selection.per == "global":
            return self.scope
        others = set(self.trained).difference(mine)
        return [weight for weight in self.scope if weight not in others]

    def groups(self, members: Sequence[Weight]) -> Groups:
        """They are kept, since making them costs more than using them."""
        key = "scope" if members is self.scope else tuple(members)
        groups = self._groups.get(key)
        if groups is None or groups.signature != signature(members):
            self._place(members)
            groups = self._groups[key] = Groups(members, self.selection.per)
        return groups

    def regroup(self) -> None:
        self._groups = {}

    def refuse_if_idle(self) -> None:
        """Raise if no selected weight is trained, and none is merely waiting to be unfrozen."""
        if not self.trained and all(self._thawed()):
            raise ValueError(
                f"{self.selection.owner} would do nothing: no optimizer holds {self.describe()}. "
                "Give these weights to the optimizer, or select others with params=."
            )

    def refuse_sparse(self, what: str) -> None:
        for weight in self.selected:
            if weight.is_sparse and weight.tensor.requires_grad:
                raise ValueError(
                    f"{what} needs dense gradients, but {weight.name} has sparse=True. Leave it "
                    "out with params=, set sparse=False, or limit it with MaxNorm."
                )

    def describe(self) -> str:
        frozen = {False: " (frozen for now)", True: ""}
        return listed([w.name + frozen[w.tensor.requires_grad] for w in self.selected])

    def _thawed(self) -> list[bool]:
        if self._is_lazy:
            return [w.tensor.requires_grad and not is_lazy(w.tensor) for w in self.selected]
        flags = list(map(attrgetter("requires_grad"), self._tensors))
        return (
            flags if all(flags) else [x.requires_grad or x.grad is not None for x in self._tensors]
        )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 8 else [*names[:6], f"and {len(names) - 6} more"])

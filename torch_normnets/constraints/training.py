"""Which of the selected weights are being trained, and by which optimizer."""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from torch_normnets.constraints.selection import Selection
from torch_normnets.constraints.weights import Weight


class TrainedWeights:
    """Follows a selection while layers are frozen, unfrozen or added.

    The lists that it returns are the same objects for as long as nothing changes, so callers can
    cache by identity.
    """

    def __init__(self, model: nn.Module, selection: Selection) -> None:
        self.model, self.selection = model, selection
        self.selected = selection.apply(model)
        self._seen = set(map(id, model.parameters()))
        self._by_optimizer: dict[int, tuple[list[int], list[bool], list[Weight]]] = {}
        self.trained: list[Weight] = []
        """Those that some optimizer trained when it was last seen."""

    def begin(self, optimizers: Sequence[Optimizer]) -> None:
        """Meet all the optimizers, before `toggle_optimizer` can make weights look frozen."""
        self._by_optimizer.clear()
        for optimizer in optimizers:
            self.of(optimizer)

    def of(self, optimizer: Optimizer) -> list[Weight]:
        """Those that `optimizer` trains now."""
        held = [id(p) for group in optimizer.param_groups for p in group["params"]]
        cached = self._by_optimizer.get(id(optimizer))
        if cached and cached[0] == held and cached[1] == self._thawed():
            return cached[2]
        if not self._seen.issuperset(held):
            self._seen.update(held)
            before = {id(weight.tensor): weight for weight in self.selected}
            self.selected = [before.get(id(w.tensor), w) for w in self.selection.apply(self.model)]
        thawed, members = self._thawed(), set(held)
        mine = [
            weight
            for weight, moves in zip(self.selected, thawed, strict=True)
            if moves and id(weight.tensor) in members
        ]
        self._by_optimizer[id(optimizer)] = (held, thawed, mine)
        anyones = {weight for _, _, weights in self._by_optimizer.values() for weight in weights}
        trained = [weight for weight in self.selected if weight in anyones]
        if trained != self.trained:
            self.trained = trained
        return mine

    def scope(self) -> list[Weight]:
        """The trained weights, and any that were asked for by name."""
        trained = set(self.trained)
        return [weight for weight in self.selected if weight.named or weight in trained]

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
        names = [
            weight.name + ("" if weight.tensor.requires_grad else " (frozen for now)")
            for weight in self.selected
        ]
        return ", ".join(names if len(names) <= 8 else [*names[:6], f"and {len(names) - 6} more"])

    def _thawed(self) -> list[bool]:
        return [w.tensor.requires_grad or w.tensor.grad is not None for w in self.selected]

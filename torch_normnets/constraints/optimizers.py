"""What torch's optimizers do with a gradient. Of others, nothing is assumed."""

from typing import NamedTuple

from torch import Tensor, optim
from torch.optim import Optimizer

_ENTRYWISE = (
    optim.SGD,
    optim.ASGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.SparseAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
    optim.Rprop,
)


class Descent(NamedTuple):
    """The optimizer descends along sign × gradient + decay × weight."""

    sign: int
    decay: float


def scales_each_entry(optimizer: Optimizer) -> bool:
    """Whether each entry moves against its own gradient, whatever the others' are."""
    return isinstance(optimizer, _ENTRYWISE)


def descents(optimizer: Optimizer) -> dict[int, Descent]:
    """By their ids, for the parameters that do not simply descend along their gradient."""
    found: dict[int, Descent] = {}
    for group in optimizer.param_groups:
        is_decoupled = isinstance(optimizer, optim.AdamW) or group.get("decoupled_weight_decay")
        adds_decay = scales_each_entry(optimizer) and not is_decoupled
        decay = group.get("weight_decay", 0.0) if adds_decay else 0.0
        if decay or group.get("maximize"):
            descent = Descent(-1 if group.get("maximize") else 1, decay)
            found |= dict.fromkeys(map(id, group["params"]), descent)
    return found


def plain_rate(optimizer: Optimizer) -> Tensor | float | None:
    """The largest learning rate, if steps are in proportion to the gradient."""
    is_plain = isinstance(optimizer, (optim.SGD, optim.ASGD))
    return max(group["lr"] for group in optimizer.param_groups) if is_plain else None

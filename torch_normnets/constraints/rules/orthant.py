"""Exact zeros under an L1 budget, for any optimizer.

As in OWL-QN (Andrew and Gao, 2007), an entry that crosses zero stops there, and leaves only when
its gradient outweighs the multiplier. Here that is its mean gradient, as one batch's is too noisy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.sharding import gathered, local, local_part
from torch_normnets.constraints.weights.weight import Weight

_RATE = 0.05


class Orthant:
    signs: list[Tensor]
    """Of the weights before the step."""
    _proposed: list[Tensor]
    _sides: tuple[Tensor, ...]
    """The sign that each entry may have after it."""
    _acts: Tensor | None

    def __init__(self) -> None:
        self._means: dict[str, Tensor] = {}
        """Of each weight's gradient, and sharded like it."""
        self._loaded: dict[str, Tensor] = {}
        self.discard()

    def observe(self, groups: Groups, mine: Sequence[Weight], weighting: Tensor | float) -> None:
        means, grads = list(map(self._mean_of, groups.weights)), groups.gradients(mine)
        # Other optimizers' means stay as they are.
        seen = [mean if grad is None else grad for mean, grad in zip(means, grads, strict=True)]
        if isinstance(weighting, Tensor) or weighting != 1:
            seen = [x if x is mean else x / weighting for x, mean in zip(seen, means, strict=True)]
        self._proposed = list(torch._foreach_lerp(means, seen, _RATE))
        self.signs = list(torch._foreach_sign(groups.offsets()))

    def subgradient(self, groups: Groups, slopes: Tensor) -> Sequence[Tensor]:
        """Of ‖w‖₁. At a zero it cancels as much of the mean gradient as it can."""
        pull = torch._foreach_neg(self._proposed)
        groups.multiply_(list(pull), slopes.clamp(min=1e-30).reciprocal())
        torch._foreach_clamp_min_(pull, -1)
        torch._foreach_clamp_max_(pull, 1)
        torch._foreach_addcmul_(pull, pull, torch._foreach_abs(self.signs), -1)
        self._sides = torch._foreach_add(self.signs, torch._foreach_trunc(pull))
        self._acts = slopes.sign()
        return torch._foreach_add(self.signs, pull)

    def after_step(self, groups: Groups, took_effect: Tensor | bool) -> None:
        if not self._proposed:
            return
        means = list(map(self._mean_of, groups.weights))
        if isinstance(took_effect, Tensor):
            pairs = zip(self._proposed, means, strict=True)
            self._proposed = [torch.where(took_effect, new, old) for new, old in pairs]
        torch._foreach_copy_(means, self._proposed)
        if self._acts is not None:
            offsets = groups.offsets()
            stays = torch._foreach_mul(torch._foreach_sign(offsets), self._sides)
            torch._foreach_clamp_min_(stays, 0)
            strayed = torch._foreach_addcmul(offsets, offsets, stays, -1)
            groups.add_(groups.tensors(), strayed, self._acts * (-1.0 * took_effect))

    def discard(self) -> None:
        self.signs, self._proposed, self._sides, self._acts = [], [], (), None

    def end(self) -> None:
        """Shards cannot outlive their process group, so they are let go."""
        self._loaded |= {name: x for name, x in self._means.items() if local(x) is x}
        self._means = {}

    def state_dict(self) -> dict[str, Tensor]:
        return self._loaded | {name: gathered(x).cpu().clone() for name, x in self._means.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._loaded, self._means = dict(state), {}

    def _mean_of(self, weight: Weight) -> Tensor:
        if weight.name not in self._means:
            self._means[weight.name] = mean = torch.zeros_like(weight.tensor)
            if (saved := self._loaded.pop(weight.name, None)) is not None:
                local(mean).copy_(local_part(saved, mean))
        return local(self._means[weight.name])

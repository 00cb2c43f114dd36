"""Where the weights started, for limits that are relative to them or placed around them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.sharding import gathered, is_sharded, local, local_part
from torch_normnets.constraints.weights.weight import Weight

Measure = Callable[[Sequence[Weight]], dict[str, Tensor]]
"""Gives the norm of each group, under its weight's name."""


class Anchor:
    """Records each weight before the first step that trains it, so frozen ones cost nothing."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.centers: dict[str, Tensor] = {}
        self.norms: dict[str, Tensor] = {}
        self._layer: weakref.ref[nn.Module] | None = None
        """One of the model that was recorded, unless the record was loaded."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layer": None}

    @property
    def is_empty(self) -> bool:
        return not (self.centers or self.norms)

    def is_of(self, selected: Sequence[Weight]) -> bool:
        """Whether the record can be of the model that has these weights."""
        is_same = self._layer is None or any(w.layer is self._layer() for w in selected)
        return is_same and {*self.centers, *self.norms} <= {w.name for w in selected}

    @torch.no_grad()
    def place(self, weights: Sequence[Weight], measure: Measure, p: float) -> None:
        """Record those that are new, and give each its `center` and `first_norms`."""
        if new := [w for w in weights if w.name not in self.centers and w.name not in self.norms]:
            for weight in new:
                weight.center = weight.first_norms = None
            if self.selection.relative:
                self.norms |= self._checked(new, measure(new))
            if self.selection.center:
                self.centers |= {weight.name: weight.tensor.detach().clone() for weight in new}
            self._layer = weakref.ref(new[0].layer)
        for weight in weights:
            if self.selection.center:
                weight.center = self.centers[weight.name] = self._beside(weight)
            if self.selection.relative:
                if len(self.norms[weight.name]) < weight.pieces:
                    self.norms[weight.name] = weight.shared_among_experts(
                        self.norms[weight.name], p
                    )
                weight.first_norms = self.norms[weight.name].to(local(weight.tensor).device)

    def offload(self) -> None:
        """Lightning moves the model to the CPU after a fit, and the copies follow it."""
        self.norms = {name: x.cpu() for name, x in self.norms.items()}
        self.centers = {name: x if is_sharded(x) else x.cpu() for name, x in self.centers.items()}

    def state_dict(self) -> dict[str, Any]:
        norms = {name: x.cpu() for name, x in self.norms.items()}
        centers = {name: gathered(x).cpu() for name, x in self.centers.items()}
        return {key: x for key, x in {"first_norms": norms, "centers": centers}.items() if x}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        norms, centers = dict(state.get("first_norms", {})), dict(state.get("centers", {}))
        wanted = self.selection.relative, bool(self.selection.center)
        if (norms or centers) and (bool(norms), bool(centers)) != wanted:
            raise ValueError(
                f"This state was saved with relative={bool(norms)} and center="
                f"{'initial' if centers else None!r}. Give {self.selection.owner} the same."
            )
        self.norms, self.centers, self._layer = norms, centers, None

    def _beside(self, weight: Weight) -> Tensor:
        center, x = self.centers[weight.name], weight.tensor
        if center.shape != x.shape:
            raise ValueError(
                f"{self.selection.owner} holds starting weights of shape {list(center.shape)} for "
                f"{weight.name}, which is {list(x.shape)}. Make a new one for each model."
            )
        if is_sharded(x) and not is_sharded(center):
            whole, center = center, torch.empty_like(x)
            local(center).copy_(local_part(whole, x))
        return center.to(x.device, x.dtype)

    def _checked(self, weights: Sequence[Weight], norms: dict[str, Tensor]) -> dict[str, Tensor]:
        norms, per = {name: x.clone() for name, x in norms.items()}, self.selection.per
        for weight in weights:
            own, row = norms[weight.name], weight.padding_row
            if row is not None and per == "unit" and len(own) == weight.units:
                own[row] = own[row].where(own[row] > 0, own.mean())  # it stands for no token
        if per == "global":
            groups = {", ".join(norms): torch.cat([*norms.values(), *self.norms.values()]).sum()}
        else:
            groups = norms
        for name, own in groups.items():
            if not own.is_meta and (bad := (~((own > 0) & own.isfinite())).flatten()).any():
                first = int(bad.nonzero()[0])
                is_unit = any(w.name == name and w.units == len(bad) for w in weights)
                kind = "unit" if is_unit and per == "unit" else "block"
                where = f"{kind} {first} of " * (len(bad) > 1)
                raise ValueError(
                    f"{self.selection.owner}(relative=True) measures each group by its first norm, "
                    f"but that of {where}{name} is {own.flatten()[first]:g}, and zero has no "
                    "useful multiple. Leave it out with params=, or give it an absolute limit."
                )
        return norms


def scales(weights: Sequence[Weight], per: str, p: float) -> Tensor | None:
    """The first norm of each group of these weights, or None if the limit is not relative."""
    parts = [weight.first_norms for weight in weights if weight.first_norms is not None]
    if not parts:
        return None
    norms = torch.cat([part.to(parts[0].device) for part in parts])
    return torch.linalg.vector_norm(norms, p, 0, keepdim=True) if per == "global" else norms

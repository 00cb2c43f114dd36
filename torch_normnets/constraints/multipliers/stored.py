"""A multiplier's state as named tensors, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_normnets.constraints.multipliers.state import TINY, State, init

KEYS = {
    "value": "value",
    "integral": "integral",
    "size": "unit",
    "gain": "search",
    "peak": "band",
    "error": "fast",
    "lean": "slow",
    "gradient": "recent",
    "spread": "spread",
    "effort": "noise",
    "streak": "novelty",
    "skipped": None,
    "age": None,
}
"""The field under each key. The keys are those of format 1, because a distributed checkpoint cannot
be loaded with a key that it lacks. Format 2 differs in that `age` is negative: −1 − the steps."""


def stored(state: State, skipped: Tensor, steps: int) -> dict[str, Tensor]:
    fields = {key: getattr(state, field).clone() for key, field in KEYS.items() if field}
    return fields | {"skipped": skipped.clone(), "age": torch.full_like(skipped, -1 - steps)}


def missing(saved: Mapping[str, Tensor]) -> list[str]:
    is_old = "age" in saved and not saved["age"].lt(0).any()
    return [key for key in KEYS if key not in saved and not (is_old and key == "effort")]


def restored(saved: Mapping[str, Tensor]) -> tuple[State, Tensor, int]:
    """The arguments of `stored`."""
    value, age = saved["value"], saved["age"]
    if age.lt(0).any():
        fields = {field: saved[key] for key, field in KEYS.items() if field}
        fields["slow"] = fields["slow"] + TINY * (fields["slow"] == 0)
        return init(value)._replace(**fields), saved["skipped"], int(-1 - age.min())
    # In format 1, only the automatic rule counted its age and kept a spread.
    is_known, fresh = age > 0, init(value)
    state = fresh._replace(
        integral=saved["integral"].where(is_known, value),
        fast=saved["error"],
        slow=saved["lean"] + TINY,
        recent=saved["lean"],
        spread=(saved["spread"] + TINY).where(is_known, fresh.spread),
        novelty=(3 / (age + 3)).where(is_known, 1),
    )
    return state, saved["skipped"], 0

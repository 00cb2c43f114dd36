"""The options that a head's state dict records, since its weights fit other formulas too."""

import json
from typing import Any

import torch
from torch import Tensor


def encoded(options: dict[str, Any]) -> Tensor:
    """As a tensor, which every format of checkpoint can hold; wide enough to be averaged."""
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.int32, device="cpu")


def check_options(options: dict[str, Any], stored: Tensor, head: str, key: str) -> None:
    """Refuse a state dict that came from a head with other options."""
    if stored.is_meta:
        return
    cure = f"Build the head as it was saved, or delete {key!r} to load the weights anyway."
    try:
        saved = dict(json.loads(bytes(stored.float().round().long().tolist())))
    except (TypeError, ValueError) as error:
        raise RuntimeError(
            f"The options of {head} in this state dict are damaged. {cure}"
        ) from error
    names = [name for name in options | saved if options.get(name) != saved.get(name)]
    if names:
        theirs, ours = (
            ", ".join(f"{name}={some.get(name)!r}" for name in names) for some in (saved, options)
        )
        raise RuntimeError(
            f"This state dict is from a head with {theirs}, but this {head} has {ours}, so its "
            f"distances would differ. {cure}"
        )

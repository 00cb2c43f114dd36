"""What a state dict says of the head that saved it, whose weights fit other formulas too."""

import json
import sys
import traceback
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from torch_normnets.norms.gain import is_gain

OPTIONS_KEY = "_extra_state"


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


def is_whole(head: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> bool:
    """Whether `state` is all that a head saved, and not a shard or some other part of a model."""
    if metadata.get("version") == 1:
        return True
    keys = [prefix + name for name, p in head.named_parameters() if not is_gain(p)]
    # Some loaders assign one key at a time to a model on the meta device.
    is_streamed = metadata.get("assign_to_params_buffers") and "version" not in metadata
    if is_streamed and any(is_gain(p) and not p.is_meta for p in head.parameters()):
        return False
    return all(key in state for key in keys or [prefix + OPTIONS_KEY])


def is_filling_missing_keys() -> bool:
    """Hugging Face's `from_pretrained` assigns uninitialised memory for a key that a file lacks."""
    frames = islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_code.co_name.startswith("_move_missing_keys") for frame, _ in frames)


def is_asking_for_keys() -> bool:
    """Lightning loads a distributed checkpoint into a state dict, and fails on a key it lacks."""
    return "torch.distributed.checkpoint.state_dict" in sys.modules and any(
        frame.f_code.co_name == "_load_checkpoint"
        and frame.f_globals.get("__name__", "").endswith("strategies.model_parallel")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )

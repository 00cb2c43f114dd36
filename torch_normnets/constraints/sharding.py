"""Plain tensors to and from the `DTensor`s that FSDP2 and tensor parallelism make of parameters."""

import math
from typing import Any

from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")  # importing DTensor takes half a second


def gathered(x: Any) -> Tensor:
    """All of `x`. Every rank must call this."""
    return x.full_tensor() if is_sharded(x) else x


def on_this_rank(x: Any) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def shard_count(x: Any) -> int:
    """How many different parts of `x` the ranks hold."""
    placements = enumerate(x.placements if is_sharded(x) else ())
    return math.prod(x.device_mesh.size(axis) for axis, kind in placements if kind.is_shard())


def shared_like(x: Tensor, parameter: Any) -> Tensor:
    """`x`, which every rank holds whole, in a form that can be combined with `parameter`."""
    if not is_sharded(parameter):
        return x
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)

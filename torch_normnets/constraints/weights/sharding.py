"""Plain tensors to and from the `DTensor`s that FSDP2 and tensor parallelism make of parameters.

Offloaded shards live on the CPU, so whatever is exchanged first moves to the device of the mesh.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")  # importing DTensor takes half a second


def gathered(x: Any) -> Tensor:
    """All of `x`. Every rank must call this."""
    return x.to(x.device_mesh.device_type).full_tensor() if is_sharded(x) else x


def local(x: Any) -> Tensor:
    return x.to_local() if is_sharded(x) else x


def local_part(x: Tensor, parameter: Any, whole: Sequence[int] = ()) -> Tensor:
    """The part of `x` that goes with this rank's shard. The axes in `whole` are not split."""
    if not is_sharded(parameter):
        return x.to(parameter.device)
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [
        p if hasattr(p, "dim") and p.dim not in whole else Replicate() for p in parameter.placements
    ]
    can_stay_local = "src_data_rank" in inspect.signature(distribute_tensor).parameters
    options: dict[str, Any] = {"src_data_rank": None} if can_stay_local else {}
    part = distribute_tensor(x, parameter.device_mesh, placements, **options).to_local()
    return part.to(local(parameter).device)


def widest_mesh(tensors: Sequence[Any]) -> Any:
    """The mesh that spans the most ranks, or None if nothing is sharded."""
    meshes = (x.device_mesh for x in tensors if is_sharded(x))
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def copies(x: Any, mesh: Any) -> int:
    """How many ranks of `mesh` hold each entry of `x`."""
    placements = enumerate(x.placements if is_sharded(x) else ())
    # Not `is_shard`, which is false for the strided shards of FSDP2 over tensor parallelism.
    return mesh.size() // math.prod(
        x.device_mesh.size(i) for i, p in placements if hasattr(p, "dim")
    )


def reduced(x: Tensor, mesh: Any, largest: bool) -> Tensor:
    """The sum, or the largest, of `x` over the ranks of `mesh`."""
    shared = x.to(mesh.device_type)
    operation = distributed.ReduceOp.MAX if largest else distributed.ReduceOp.SUM
    for group in [None] if mesh.size() == distributed.get_world_size() else mesh.get_all_groups():
        distributed.all_reduce(shared, operation, group)
    return shared.to(x.device)

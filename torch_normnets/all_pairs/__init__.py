"""Tables of distances and nearest neighbours, for any head that gives a `Kernel`."""

from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.nearest import Direction, Neighbours, topk
from torch_normnets.all_pairs.table import all_pairs, check_size

__all__ = ["Direction", "Kernel", "Neighbours", "all_pairs", "check_size", "topk"]

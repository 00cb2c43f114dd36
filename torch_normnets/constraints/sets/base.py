"""The base class of constraint sets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from torch_normnets.constraints.weights.precision import measuring_dtype, norms


class ConstraintSet(ABC):
    """A set that weights can be projected onto. Subclass it and write `project`.

    Example:
        >>> import torch
        >>> class ZeroMean(ConstraintSet):
        ...     def project(self, x):
        ...         return x - x.mean(-1, keepdim=True)
        >>> ZeroMean().violation(torch.tensor([[1.0, -1.0, 2.0, -2.0], [1.0, 1.0, 1.0, 1.0]]))
        tensor([0., 2.])
    """

    axes: int = 1
    """The trailing axes that make one point: 1 for vectors, 2 for matrices, 0 for entries."""

    is_convex_or_smooth: bool | None = None
    """Set it to True, and any optimizer trains to the constrained optimum: `tangent` is then on by
    default. False refuses `tangent=True`, which would keep weights on their piece of the set."""

    shape: tuple[int, ...] = ()
    """For a set of entries that treats them differently: what must broadcast against a weight."""

    keeps_zeros: bool = False
    """Whether entries that are zero stay zero, as pruned weights need."""

    relative_norm: float | None = 2
    """The p of the norm that `relative=True` scales the set by, which for matrices is their
    operator norm. None for a set that scaling leaves as it is."""

    is_square: bool = False
    """Whether its points are square matrices."""

    has_tangent = False
    """Whether it defines `tangent`."""

    def __init_subclass__(cls) -> None:
        """A subclass with a projection of its own is another set, of which nothing is assumed."""
        super().__init_subclass__()
        own = vars(cls)
        if "project" in own:
            cls.is_convex_or_smooth = own.get("is_convex_or_smooth")
        if "project" in own or "tangent" in own:
            cls.has_tangent = "tangent" in own

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """The point of the set nearest to `x` in Euclidean distance. `x` is left as it is.

        Leading axes count points, all of the same set: a call may get only some units of a weight.
        """

    def project_with_zeros(self, x: Tensor, zeros: Tensor) -> Tensor:
        """The nearest point once the entries where `zeros` is true have been set to zero."""
        return self.project(x.masked_fill(zeros, 0))

    def tangent(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The part of `gradient` that lies along the set at its point `x`.

        A smooth set may define this, to save a projection in each step.
        """
        raise NotImplementedError

    def violation(self, x: Tensor) -> Tensor:
        """The Euclidean distance to the set from each vector, or each matrix, in `x`."""
        x = x.to(measuring_dtype(x))
        dims = tuple(range(x.ndim))[-max(1, self.axes) :]
        return norms(x - self.project(x), 2, dims).squeeze(dims)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether its own `shape` broadcasts to this one."""
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return len(self.shape) <= len(shape) and all(own in (1, size) for own, size in pairs)

    def __repr__(self) -> str:
        settings = (f"{key}={value!r}" for key, value in vars(self).items() if key[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"

    def _checked(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(f"{self} needs a floating-point tensor, but got {x.dtype}.")
        if x.ndim < self.axes:
            raise ValueError(f"{self} acts on the last {self.axes} axes, but got {list(x.shape)}.")
        if not self.fits(x.shape):
            raise ValueError(f"The bounds of {self} do not broadcast to {list(x.shape)}.")
        if self.is_square and x.shape[-1] != x.shape[-2]:
            raise ValueError(f"{self} needs square matrices, but got {list(x.shape)}.")
        return x

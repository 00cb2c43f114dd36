"""A soft maximum, which lets gradients reach every facet of a polytope.

Under a true maximum, a facet that is nowhere the largest never moves again. The p-norm of the
components is still a norm, and tends to their maximum as p grows. Facets that share a face then
merge, so that few are left over to cut the corners between the training points.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from torch_normnets.constraints.weights.precision import at_least_single
from torch_normnets.norms.pooling import Pooling

_FIRST_POWER, _LAST_POWER = 30.0, 3000.0


def maxima(head: nn.Module) -> list[Pooling]:
    return [m for m in head.modules() if isinstance(m, Pooling) and m.kind == "max"]


def soft_maximum(components: Tensor, progress: float) -> Tensor:
    """Over the last axis. It sharpens as `progress` goes from 0 to 1."""
    power = _FIRST_POWER * (_LAST_POWER / _FIRST_POWER) ** progress
    logs = at_least_single(components).clamp(min=1e-30).log()
    # Far lower terms would only be denormal numbers, which are slow.
    logs = logs.clamp(min=logs.detach().amax(-1, keepdim=True) - 50 / power)
    return ((power * logs).logsumexp(-1) / power).exp().to(components.dtype)


@contextmanager
def softened(head: nn.Module, progress: float) -> Iterator[None]:
    """Within it the head's maxima are soft, unless `progress` has reached 1."""
    with ExitStack() as hooks:
        for pooling in maxima(head) if progress < 1 else ():
            hook = pooling.register_forward_hook(lambda _, x, __: soft_maximum(x[0], progress))
            hooks.enter_context(hook)
        yield

"""A limit on each layer's gain."""

from torch_normnets import arguments
from torch_normnets.callbacks.stateful import StatefulCallback
from torch_normnets.constraints.rules.lipschitz import GainLimit
from torch_normnets.constraints.weights.selection import Center, Params, Selection


class Lipschitz(StatefulCallback[GainLimit]):
    """After every step, no selected layer stretches any input by more than `max_value`.

    That factor is the layer's gain: its operator norm as a linear map. For a convolution the limit
    holds at any input size. The gain is estimated, so it holds to within 1%. Only the directions
    that are stretched too far are cut back, and layers within the limit are left bit for bit.

    It takes linear, embedding and convolution layers, and refuses others by name. It logs each
    layer's `gain`, which for a convolution is an upper bound.

    Args:
        max_value: The largest gain of each layer.
        params: See `Projection`, also for `blocks` and `name`.
        relative: The limit is a multiple of each layer's gain when the first fit starts.
        center: `"initial"` limits the gain of the change in each layer since then.

    Example:
        >>> callback = Lipschitz(1.0, params="critic.*")
    """

    def __init__(
        self,
        max_value: float,
        *,
        params: Params = None,
        relative: bool = False,
        center: Center = None,
        blocks: int = 1,
        name: str | None = None,
    ) -> None:
        selection = Selection(type(self).__name__, params, "tensor", None, relative, center, blocks)
        limit = arguments.positive("max_value", max_value)
        super().__init__(GainLimit(selection, limit), name, limit)

    @property
    def max_value(self) -> float:
        """It can be assigned during a fit."""
        return self.rule.max_value

    @max_value.setter
    def max_value(self, value: float) -> None:
        self.rule.max_value = arguments.positive("max_value", value)

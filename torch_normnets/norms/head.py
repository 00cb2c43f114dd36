"""What norms and distances share: options, gain, guarantees, and checks of input and state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.norms import gain, stored
from torch_normnets.norms.modes import is_autocast
from torch_normnets.norms.pooling import Pooling, PoolingKind


class Head(nn.Module):
    """The base of `Norm` and `Distance`."""

    axioms: frozenset[str]
    """What the pooled components guarantee, before `symmetric` and `definite` add to it."""

    pair_width: int
    """About how many numbers `components` holds for each pair. It sets the size of blocks."""

    gain_terms: nn.Parameter | None
    _version = 2  # version 1 had no gain, and recorded no options

    def __init__(
        self,
        in_features: int,
        *,
        components: int = 1,
        pooling: PoolingKind = "sum",
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = arguments.count("in_features", in_features)
        self.num_components = arguments.count("components", components)
        self.symmetric = arguments.one_of("symmetric", symmetric, (False, True))
        self.definite = arguments.one_of("definite", definite, (False, True))
        self.pair_width = max(in_features, components)
        self.pooling = Pooling(pooling, components, device=device, dtype=dtype)
        if definite:
            self.raw_floor = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.learn_gain = arguments.one_of("learn_gain", learn_gain, (False, True))
        terms = nn.Parameter(torch.empty(gain.TERMS, device=device, dtype=dtype))
        self.register_parameter("gain_terms", terms if self._takes_gain() else None)
        Head.reset_parameters(self)

    @property
    def guarantees(self) -> frozenset[str]:
        """The axioms that hold for every value of the parameters."""
        options = {"symmetric": self.symmetric, "definite": self.definite}
        return self.axioms | {name for name, chosen in options.items() if chosen}

    @property
    def output_gain(self) -> float:
        """The learned factor on the result. Assign it if you know the unit of your costs."""
        terms = self._gain_holder().gain_terms
        return 1.0 if terms is None else gain.gain_of(terms.detach()).item()

    @output_gain.setter
    def output_gain(self, value: float) -> None:
        terms = self._gain_holder().gain_terms
        if terms is not None:
            gain.set_gain(terms, value)
        elif value != 1:
            raise ValueError(
                f"This {type(self).__name__} has no gain: it was built with learn_gain=False, or "
                "loaded a state dict without one. Multiply its result instead."
            )

    def reset_parameters(self) -> None:
        self.pooling.reset_parameters()
        if self.gain_terms is not None:
            nn.init.zeros_(self.gain_terms)
        if self.definite:
            nn.init.constant_(self.raw_floor, -5.0)

    def extra_repr(self) -> str:
        return f"{self.in_features}, symmetric={self.symmetric}, definite={self.definite}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "gain_terms" and param is not None:
            if stored.is_filling_missing_keys():
                param.detach().zero_()
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(gain.StepWatch())
        super().register_parameter(name, param)

    def get_extra_state(self) -> Any:
        return stored.encoded(self._formula_options())

    def set_extra_state(self, state: Any) -> None:
        """Nothing to set: the options were compared before any weight was loaded."""

    def _formula_options(self) -> dict[str, Any]:
        """The options that change the formula, and need not change the shape of a parameter."""
        return {
            "components": self.num_components,
            "pooling": self.pooling.kind,
            "symmetric": bool(self.symmetric),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"learn_gain": False} | state)  # a whole head, pickled in version 1
        self._parameters.setdefault("gain_terms", None)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        has_our_options = type(self).get_extra_state is Head.get_extra_state
        if (
            has_our_options
            and self._gain_holder().gain_terms is None
            and stored.is_asking_for_keys()
        ):
            del destination[prefix + stored.OPTIONS_KEY]  # the checkpoint may be of version 1

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        is_whole = stored.is_whole(self, state_dict, prefix, local_metadata)
        if type(self).get_extra_state is Head.get_extra_state:
            key = prefix + stored.OPTIONS_KEY
            options = state_dict.setdefault(key, self.get_extra_state())
            stored.check_options(self._formula_options(), options, type(self).__name__, key)
        if self._takes_gain():
            self._match_saved_gain(state_dict, prefix + "gain_terms", is_whole)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _match_saved_gain(self, state_dict: dict[str, Any], key: str, is_whole: bool) -> None:
        """A head that was saved without a gain goes on without one.

        Then the optimizer that Lightning builds next has the parameters of the saved optimizer.
        """
        terms = self.gain_terms
        if key in state_dict and terms is None:
            like = next(self.parameters(), state_dict[key])
            self.gain_terms = nn.Parameter(like.new_zeros(gain.TERMS))
        if key in state_dict or terms is None:
            return
        if not is_whole:
            state_dict[key] = terms
        elif type(terms.data) is Tensor:
            self.gain_terms = None
        else:  # whatever has sharded it still expects it
            state_dict[key] = torch.zeros_like(terms)

    def _takes_gain(self) -> bool:
        """A formula that is written in `forward` may leave a gain unused, which DDP refuses."""
        writers: list[Any] = [cls for cls in type(self).__mro__ if "components" in vars(cls)]
        return self.learn_gain and len(writers) > 1 and writers[0].forward is writers[-1].forward

    def _gain_holder(self) -> "Head":
        return self

    def _with_options(
        self, one_way: Callable[[bool], Tensor], euclidean: Callable[[], Tensor]
    ) -> Tensor:
        """gain × (the way there + the way back if symmetric + λ × the length if definite).

        `one_way(back)` gives the pooled components.
        """
        value = one_way(False)
        if self.symmetric and "symmetric" not in self.axioms:
            value = value + one_way(True)
        if self.definite:
            least = max(1e-12, torch.finfo(value.dtype).tiny)  # softplus can underflow to 0
            value = value + (nn.functional.softplus(self.raw_floor) + least).squeeze() * euclidean()
        terms = self.gain_terms
        return value if terms is None else gain.scaled(value, terms)

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"{type(self).__name__} takes floating-point tensors, but got {found}. "
                "Convert with torch.as_tensor(x).float()."
            )
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__} has in_features={self.in_features}, but got an input of "
                f"shape {list(x.shape)}. Put {self.in_features} features on the last axis."
            )
        if is_autocast(x):
            dtypes = (p.dtype for p in self.parameters() if not gain.is_gain(p))
            return x.to(next(dtypes, torch.promote_types(x.dtype, torch.float32)))
        return x


def is_customised(head: nn.Module, base: type[nn.Module]) -> bool:
    """Whether a call to `head` may do more than `base.forward`, so that it must not be bypassed."""
    hooked = bool(head._forward_hooks or head._forward_pre_hooks)
    return hooked or type(head).forward is not base.forward

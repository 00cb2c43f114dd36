"""Which parameters a constraint applies to."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from typing import Literal, get_args

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from torch_normnets import arguments
from torch_normnets.constraints.weights.layers import Layout, known_layout
from torch_normnets.constraints.weights.weight import Weight

Params = str | Sequence[str] | Callable[[str, nn.Parameter], bool] | None
Per = Literal["unit", "tensor", "global"]
Center = Literal["initial"] | None

_WRAPPERS = ("_orig_mod", "_forward_module", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class _Candidate:
    names: tuple[str, ...]
    """What users may call it. The first has no wrappers in it, and no `_orig`."""
    key: str
    tensor: Tensor
    layer: nn.Module
    attribute: str
    computed: bool = False

    @property
    def layout(self) -> Layout | None:
        return known_layout(self.layer, self.attribute, self.names[0], self.tensor)

    @property
    def entries(self) -> tuple[object, int, int]:
        """The device and range of its memory, or its identity. It is the same for tied weights."""
        x = self.tensor
        if type(x) is not nn.Parameter or not x.data_ptr():  # lazy, sharded or on no device
            return id(x), 0, 0
        return x.device, x.data_ptr(), x.data_ptr() + x.numel() * x.element_size()


@dataclass(frozen=True)
class Selection:
    """The arguments that say which weights a constraint takes, and how it measures them."""

    owner: str
    """The caller, for messages."""
    params: Params = None
    per: Per = "unit"
    dim: int | None = None
    relative: bool = False
    center: Center = None
    blocks: int = 1
    needs_units: bool = True
    """Whether the result depends on which axis counts the units."""

    @property
    def is_anchored(self) -> bool:
        """Whether it depends on where the weights started."""
        return self.relative or self.center is not None

    def __post_init__(self) -> None:
        arguments.count("blocks", self.blocks)
        if not isinstance(self.relative, bool):
            raise TypeError(f"relative must be True or False, but got {self.relative!r}.")
        if not (self.center is None or (isinstance(self.center, str) and self.center == "initial")):
            found = (
                repr(self.center) if isinstance(self.center, str) else type(self.center).__name__
            )
            raise ValueError(
                f'center must be "initial" or None, but got {found}. For other weights as the '
                "center, load them into the model before the fit."
            )
        arguments.one_of("per", self.per, get_args(Per))
        if self.dim is not None:
            arguments.count("dim", self.dim, minimum=-64)
        listed = isinstance(self.params, Sequence) and all(isinstance(g, str) for g in self.params)
        if not (self.params is None or callable(self.params) or listed):
            raise TypeError(
                f"{self.owner}: params must be a glob, a list of globs or a predicate "
                f"(name, parameter) -> bool, but got {type(self.params).__name__}."
            )

    def apply(self, model: nn.Module) -> list[Weight]:
        """The selected weights in the model's order, frozen ones included, and each only once."""
        candidates = list(_candidates(model, "", ""))
        globs = [self.params] if isinstance(self.params, str) else self.params
        if callable(globs):
            chosen = [c for c in candidates if globs(c.names[0], c.tensor)]  # type: ignore[arg-type]
            globs = []
        elif globs is None:
            known = [c for c in candidates if c.layout]
            chosen, globs = known if any(c.tensor.requires_grad for c in known) else [], []
        else:
            chosen = [c for glob in globs for c in self._matching(glob, candidates)]
        if not chosen:
            raise self._nothing(None, candidates)

        tied: dict[object, dict[str, Tensor]] = {}
        for candidate in candidates:
            tied.setdefault(candidate.entries, {})[candidate.key] = candidate.tensor
        named = {c.entries for c in chosen if not set(c.names).isdisjoint(globs)}
        wanted, weights = set(map(id, chosen)), {}
        for c in candidates:
            if id(c) in wanted and (at := c.entries) not in weights and self._is_usable(c):
                place = c.names[0], c.tensor, c.layer, c.attribute
                weights[at] = Weight(*place, *self._layout(c), keys=tied[at], named=at in named)
                self._split(weights[at])
        if not weights:
            raise self._nothing(None, candidates)
        for (a, first), (b, second) in pairwise(
            sorted(weights.items(), key=lambda item: item[0][1])
        ):
            overlap = a[0] == b[0] and b[1] < a[2]
            if overlap and first.tensor.is_contiguous() and second.tensor.is_contiguous():
                raise ValueError(
                    f"{self.owner}: {first.name} and {second.name} share only some of their "
                    "entries, which would be limited twice. Select one of them with params=."
                )
        return list(weights.values())

    def left_out(self, model: nn.Module, weights: Sequence[Weight]) -> list[str]:
        """The trainable matrices within reach of `params` that belong to no known layer."""
        if callable(self.params):
            return []
        globs = [self.params] if isinstance(self.params, str) else self.params or ["*"]
        taken = {key for weight in weights for key in weight.keys}
        return [
            c.names[0]
            for c in _candidates(model, "", "")
            if c.key not in taken and c.tensor.requires_grad and not is_lazy(c.tensor)
            if sum(size > 1 for size in c.tensor.shape) > 1
            if any(_matches(glob, name) for glob in globs for name in c.names)
        ]

    def _matching(self, glob: str, candidates: list[_Candidate]) -> list[_Candidate]:
        matches = partial(_matches, glob)
        found = [c for c in candidates if any(map(matches, c.names))]
        # A glob that would match any last part of a name is about a submodule, not a parameter.
        by_name = [c for c in found if not matches(c.names[0].rpartition(".")[0] + ".\0")]
        chosen = [c for c in found if c.layout] or by_name
        if not chosen:
            raise self._nothing(glob, candidates, found)
        return chosen

    def _split(self, weight: Weight) -> None:
        x = weight.tensor
        if self.blocks == 1:
            return
        if is_lazy(x):
            raise ValueError(
                f"{self.owner}: {weight.name} is lazy. Run one batch through the model first."
            )
        units = weight.units // weight.matrices if x.ndim > 1 else x.numel()
        if units % self.blocks:
            raise ValueError(
                f"{self.owner}: blocks={self.blocks} does not divide the {units} units of "
                f"{weight.name} {list(x.shape)}. Select only the weights to split with params=."
            )
        weight.blocks = 1 if self.per == "global" else self.blocks

    def _is_usable(self, candidate: _Candidate) -> bool:
        if candidate.computed and self.params is None and not candidate.tensor.requires_grad:
            return False
        if candidate.computed:
            raise ValueError(
                f"{self.owner} selected {candidate.names[0]}, which is computed from other "
                "parameters (a parametrisation, weight_norm or spectral_norm), so a limit on it "
                "would have no effect. Leave it out with params=, or remove the parametrisation."
            )
        return True

    def _layout(self, candidate: _Candidate) -> Layout:
        name, tensor = candidate.names[0], candidate.tensor
        if not tensor.is_floating_point() and tensor.requires_grad:
            raise TypeError(f"{self.owner} needs real weights, but {name} is {tensor.dtype}.")
        if not is_lazy(tensor) and tensor.ndim < 2:
            return Layout()
        if self.dim is not None and not is_lazy(tensor):
            if not -tensor.ndim <= self.dim < tensor.ndim:
                raise ValueError(
                    f"{self.owner}: dim={self.dim}, but {name} has {tensor.ndim} axes."
                )
            return Layout(self.dim % tensor.ndim)
        if self.dim is not None:
            raise ValueError(
                f"{self.owner}: {name} is lazy. Run one batch through the model first."
            )
        if candidate.layout is None and (
            self.blocks > 1 or (self.per == "unit" and self.needs_units)
        ):
            raise ValueError(
                f"{self.owner} cannot tell which axis of {name} {list(tensor.shape)} counts the "
                f"hidden units, as it does not know {type(candidate.layer).__name__}. Pass dim="
                + ("." if self.blocks > 1 else ', or per="tensor".')
            )
        return candidate.layout or Layout()

    def _nothing(
        self, glob: str | None, candidates: list[_Candidate], skipped: Sequence[_Candidate] = ()
    ) -> ValueError:
        names = [c.names[0] for c in skipped or candidates]
        listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        call = f'{self.owner}(params="{glob}")' if glob else self.owner
        if skipped or self.params is None:
            return ValueError(
                f"{call} matched no parameter: there is no trainable weight of a linear, "
                "convolution, embedding, attention or recurrent layer. Pass parameters' own names "
                f"in params= to pick others. Found: {listed or 'none'}."
            )
        parts = [name.split(".") for name in names]
        submodules = {".".join([*p[:end], "*"]) for p in parts for end in range(1, len(p))}
        near = difflib.get_close_matches(glob or "", [*names, *sorted(submodules)], n=3)
        hint = "Did you mean " + " or ".join(f'"{name}"' for name in near) + "?"
        return ValueError(
            f"{call} matched no parameter. {hint if near else f'The model has: {listed}.'}"
        )


def _matches(glob: str, name: str) -> bool:
    return fnmatchcase(name, glob) or name.startswith(glob + ".")


def _candidates(layer: nn.Module, prefix: str, key_prefix: str) -> Iterator[_Candidate]:
    """Every parameter, and every computed weight, each time that it occurs in the model."""
    own = {name: value for name, value in layer._parameters.items() if value is not None}
    computed: dict[str, Tensor] = {}
    if parametrize.is_parametrized(layer):
        for name, steps in layer.get_submodule("parametrizations").named_children():
            computed[name] = next(steps.parameters(), nn.Parameter(requires_grad=False))

    for name, tensor in own.items():
        stem, _, suffix = name.rpartition("_")
        stands_in = suffix in ("orig", "v", "g") and isinstance(vars(layer).get(stem), Tensor)
        pruned = stands_in and stem + "_mask" in layer._buffers
        attribute = stem if pruned else name
        if stands_in and not pruned:
            computed[stem], attribute = tensor, ""
        names = (prefix + (attribute or name), prefix + name, key_prefix + name)
        yield _Candidate(names, key_prefix + name, tensor, layer, attribute)
    for name, source in computed.items():
        yield _Candidate((prefix + name,), key_prefix + name, source, layer, name, computed=True)

    parallel = isinstance(layer, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for name, child in layer._modules.items():
        if child is not None and name != "_original_module":  # Fabric holds its model twice
            part = "" if parallel or name in _WRAPPERS else name + "."
            yield from _candidates(child, prefix + part, f"{key_prefix}{name}.")

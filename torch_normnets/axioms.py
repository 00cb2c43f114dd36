"""The axioms of norms and distances, and a search for counterexamples."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import torch
from torch import Tensor, nn

from torch_normnets import arguments

Kind = Literal["norm", "distance"]

QUASIMETRIC = frozenset({"non_negative", "identity", "triangle"})
SEMINORM = QUASIMETRIC | {"homogeneous"}

_STATEMENTS = {
    "norm": {
        "non_negative": "f(x) >= 0",
        "identity": "f(0) = 0",
        "triangle": "f(x + y) <= f(x) + f(y)",
        "homogeneous": "f(a x) = a f(x) for a >= 0",
        "symmetric": "f(x) = f(-x)",
        "definite": "f(x) > 0 for x != 0",
    },
    "distance": {
        "non_negative": "d(x, y) >= 0",
        "identity": "d(x, x) = 0",
        "triangle": "d(x, z) <= d(x, y) + d(y, z)",
        "homogeneous": "d(a x, a y) = a d(x, y) for a >= 0",
        "symmetric": "d(x, y) = d(y, x)",
        "definite": "d(x, y) > 0 for x != y",
    },
}
_SCALES = (1.0, 1e-2, 1e2)


@dataclass(frozen=True)
class Counterexample:
    """Inputs at which an axiom fails, and the values of its two sides there."""

    inputs: dict[str, Tensor]
    left: float
    right: float

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} = {_abridged(value)}" for name, value in self.inputs.items())
        return f"left side {self.left:.6g}, right side {self.right:.6g} at {inputs}"


@dataclass(frozen=True)
class AxiomResult:
    """One row of a report. `rate` is the share of samples that broke the axiom."""

    statement: str
    required: bool
    rate: float
    counterexample: Counterexample | None


@dataclass(frozen=True, repr=False)
class AxiomReport:
    """What `check_axioms` found, by axiom. Print it for a table."""

    results: dict[str, AxiomResult]

    @property
    def ok(self) -> bool:
        """Whether every required axiom held."""
        return not any(result.required and result.rate for result in self.results.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{'axiom':<14}{'statement':<36}result"]
        for name, result in self.results.items():
            if not result.rate:
                verdict = "held"
            elif result.required:
                verdict = f"FAILED on {result.rate:.1%}\n  counterexample: {result.counterexample}"
            else:
                verdict = f"not required; broken on {result.rate:.1%}"
            lines.append(f"{name:<14}{result.statement:<36}{verdict}")
        return "\n".join(lines)


@torch.no_grad()
def check_axioms(
    fn: Callable[..., Tensor],
    in_features: int | None = None,
    kind: Kind | None = None,
    *,
    samples: int = 1024,
    seed: int = 0,
    dtype: torch.dtype | None = None,
) -> AxiomReport:
    """Search for counterexamples to the axioms, on random and collinear points at three scales.

    A head must meet its `guarantees`. Any other callable must be non-negative, zero at zero and
    obey the triangle inequality, and a norm must be homogeneous too. A search can refute an axiom,
    but cannot prove one. Neither `fn` nor torch's random state is changed.

    Args:
        fn: A norm `[N, F] -> [N]`, or a distance `[N, F], [N, F] -> [N]`.
        in_features: F. Defaults to `fn.in_features`.
        kind: Defaults to what the number of arguments of `fn` implies.
        samples: Points tried at each scale.
        seed: Seed of the points.
        dtype: Precision of the check, which runs on the CPU. Defaults to float64 for modules and
            to torch's default for other callables.

    Example:
        >>> report = check_axioms(lambda x, y: (x - y).square().sum(-1), in_features=3)
        >>> report.ok, report.results["triangle"].rate > 0
        (False, True)
    """
    in_features = getattr(fn, "in_features", None) if in_features is None else in_features
    if in_features is None:
        raise ValueError("This callable has no `in_features`. Pass check_axioms(in_features=...).")
    shape = (arguments.count("samples", samples), arguments.count("in_features", in_features))
    kind = arguments.one_of("kind", kind or _kind_of(fn), _STATEMENTS)
    dtype = dtype or (torch.float64 if isinstance(fn, nn.Module) else torch.get_default_dtype())
    required = getattr(fn, "guarantees", SEMINORM if kind == "norm" else QUASIMETRIC)

    generator = torch.Generator().manual_seed(seed)
    rates = dict.fromkeys(_STATEMENTS[kind], 0.0)
    examples: dict[str, Counterexample] = {}
    with _evaluated_in(fn, dtype) as call:
        for scale in _SCALES:
            points = scale * torch.randn(3, *shape, generator=generator, dtype=dtype, device="cpu")
            for name, inputs, left, right, held in _trials(call, kind, points):
                rates[name] += (~held).sum().item() / (samples * len(_SCALES))
                if name not in examples and not held.all():
                    worst = (left - right).abs().where(~held, -1).argmax()
                    found = {key: value[worst].clone() for key, value in inputs.items()}
                    examples[name] = Counterexample(found, left[worst].item(), right[worst].item())
    return AxiomReport(
        {
            name: AxiomResult(statement, name in required, rates[name], examples.get(name))
            for name, statement in _STATEMENTS[kind].items()
        }
    )


def _trials(
    call: Callable[..., Tensor], kind: Kind, points: Tensor
) -> Iterator[tuple[str, dict[str, Tensor], Tensor, Tensor, Tensor]]:
    """Yield each axiom's name, inputs, two sides, and where it held. NaN never holds."""
    x, y, z = points
    half = len(x) // 2
    stretch = torch.linspace(0.1, 3, len(x), dtype=x.dtype, device=x.device)
    a = stretch[:, None]
    # The triangle inequality is tightest along straight lines, so half the triples lie near one.
    noise = torch.linspace(0, 1, half, dtype=x.dtype, device=x.device)[:, None] ** 4
    if kind == "norm":
        y[:half] = (a * x)[:half] + noise * y[:half]
        pair, triple, same = {"x": x}, {"x": x, "y": y}, {"x": 0 * x}
        value, reverse, stretched, at_zero = call(x), call(-x), call(a * x), call(0 * x)
        direct, detour = call(x + y), value + call(y)
    else:
        y[:half] = x.lerp(z, a / 3.1)[:half] + noise * y[:half]
        pair, triple, same = {"x": x, "y": y}, {"x": x, "y": y, "z": z}, {"x": x}
        value, reverse, stretched, at_zero = call(x, y), call(y, x), call(a * x, a * y), call(x, x)
        direct, detour = call(x, z), value + call(y, z)

    slack = 200 * torch.finfo(value.dtype).eps * value.nan_to_num(0, 0, 0).abs().max()
    zero, scaled = torch.zeros_like(value), stretch * value
    yield "non_negative", pair, value, zero, value >= -slack
    yield "identity", same, at_zero, zero, at_zero.abs() <= slack
    yield "triangle", triple, direct, detour, direct <= detour + slack
    yield "homogeneous", pair | {"a": a}, stretched, scaled, (stretched - scaled).abs() <= slack
    yield "symmetric", pair, value, reverse, (value - reverse).abs() <= slack
    yield "definite", pair, value, zero, value > 0


def _kind_of(fn: Callable[..., Tensor]) -> Kind:
    try:
        parameters = list(inspect.signature(getattr(fn, "forward", fn)).parameters.values())
    except ValueError:  # a built-in without a signature
        parameters = []
    needed = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    if needed not in (1, 2):
        raise ValueError(
            "Cannot tell from its signature whether this is a norm or a distance. "
            'Pass check_axioms(kind="norm") or kind="distance".'
        )
    return "norm" if needed == 1 else "distance"


@contextmanager
def _evaluated_in(fn: Callable[..., Tensor], dtype: torch.dtype) -> Iterator[Callable[..., Tensor]]:
    """Give `fn` as a function on the CPU in `dtype`, with dropout and the like switched off."""
    modules = list(fn.modules()) if isinstance(fn, nn.Module) else []
    state = {
        name: value.cpu().to(dtype) if value.is_floating_point() else value.cpu()
        for root in modules[:1]
        for name, value in chain(root.named_parameters(), root.named_buffers())
    }

    def call(*points: Tensor) -> Tensor:
        values = torch.func.functional_call(modules[0], state, points) if modules else fn(*points)
        if values.numel() != len(points[0]):
            raise ValueError(
                f"check_axioms needs one value for each row, but rows {list(points[0].shape)} "
                f"gave {list(values.shape)}. Reduce over the last axis only."
            )
        return values.flatten() if values.is_floating_point() else values.flatten().to(dtype)

    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        yield call
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _abridged(values: Tensor) -> str:
    shown = ", ".join(f"{value:.4g}" for value in values[:6].tolist())
    return f"({shown}, ...)" if len(values) > 6 else f"({shown})"

"""Checks of users' arguments. Each returns the value, or raises an error that names it."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any, TypeVar

T = TypeVar("T")


def finite(name: str, value: Any) -> float:
    if isinstance(value, (str, bool)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, but got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if finite(name, value) <= 0:
        raise ValueError(f"{name} must be positive, but got {value!r}.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if finite(name, value) < 0:
        raise ValueError(f"{name} must be zero or positive, but got {value!r}.")
    return float(value)


def count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")
    return value


def divisor(name: str, value: Any, in_features: int, usual: int) -> int:
    """A divisor of `in_features`. `None` gives the largest one up to `usual`."""
    count("in_features", in_features)
    if value is None:
        return max(size for size in range(1, usual + 1) if in_features % size == 0)
    if in_features % count(name, value):
        raise ValueError(
            f"{name}={value} does not divide in_features={in_features}. "
            f"Choose a divisor of {in_features}, or give the head a multiple of {value} features."
        )
    return int(value)


def widths(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Collection) or len(value) == 0:
        raise ValueError(f"{name} must list each layer's width, like (64, 64), but got {value!r}.")
    return tuple(count(f"each width in {name}", width) for width in value)

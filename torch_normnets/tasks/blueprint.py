"""How to build one of our heads again, as plain data that a checkpoint can hold."""

import inspect
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from torch import nn

import torch_normnets as tn

_NORMS = (tn.DeepNorm, tn.MahalanobisNorm, tn.PolyhedralNorm, tn.WideNorm)
_DISTANCES = (tn.ConcaveDistance, tn.IQE, tn.MRN, tn.NormDistance, tn.PQE)
_KINDS: dict[str, type[nn.Module]] = {
    **{f"torch_normnets.{kind.__name__}": kind for kind in (*_NORMS, *_DISTANCES)},
    "torch_normnets.baselines.MLP": tn.baselines.MLP,
    "torch.nn.Embedding": nn.Embedding,
    "torch.nn.Identity": nn.Identity,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("components", "facets", "groups"), attrgetter("num_components")),
    "pooling": attrgetter("pooling.kind"),
    "rank": attrgetter("component_size"),
}
"""For the arguments that are not kept under their own name."""
_NOT_KEPT = ("device", "dtype", "args", "kwargs", "_weight", "_freeze")


def blueprint(module: nn.Module) -> dict[str, Any] | None:
    """In LightningCLI's form. None for a class of the user's, whose arguments we cannot know."""
    path = next((path for path, kind in _KINDS.items() if type(module) is kind), None)
    if path is None:
        return None
    options = {}
    for name in inspect.signature(type(module)).parameters.keys() - _NOT_KEPT:
        value = _READERS.get(name, attrgetter(name))(module)
        if isinstance(value, nn.Module) and (value := blueprint(value)) is None:
            return None
        options[name] = list(value) if isinstance(value, tuple) else value
    return {"class_path": path, "init_args": dict(sorted(options.items()))}


def built(part: Any) -> Any:
    """The module of a blueprint. Anything else is returned as it is."""
    if not isinstance(part, Mapping):
        return part
    if part.get("class_path") not in _KINDS:
        raise ValueError(
            f"{part.get('class_path')!r} cannot be built from a checkpoint. Build it yourself, "
            "and pass it to load_from_checkpoint."
        )
    options = {name: built(value) for name, value in part.get("init_args", {}).items()}
    return _KINDS[part["class_path"]](**options)


def record(checkpoint: dict[str, Any], **arguments: Any) -> None:
    """Put a task's arguments where `load_from_checkpoint` finds them, unless a subclass has."""
    found = {k: blueprint(x) if isinstance(x, nn.Module) else x for k, x in arguments.items()}
    checkpoint.setdefault("hyper_parameters", {k: x for k, x in found.items() if x is not None})

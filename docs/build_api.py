"""Write docs/api.md from the docstrings. Run `python docs/build_api.py` after changing one."""

import importlib
import inspect
import re
from pathlib import Path

MODULES = ("", ".baselines", ".constraints", ".callbacks", ".datamodules", ".tasks", ".diagnostics")
PAGE = Path(__file__).with_name("api.md")
MEMBERS = {
    "Norm": ("guarantees", "output_gain", "embed", "components"),
    "Distance": (
        "guarantees",
        "output_gain",
        "forward",
        "pairwise",
        "topk",
        "index",
        "embed",
        "components",
    ),
    "Index": ("topk", "state_dict", "load_state_dict", "from_state_dict"),
    "AxiomReport": ("ok",),
    "ConcaveDistance": ("lines",),
    "ConstraintSet": ("project", "violation"),
    "LagrangeConstraint": ("forward", "step", "discard", "multiplier", "violation", "satisfied"),
    "Handle": ("remove", "curves", "state_dict", "load_state_dict"),
    "Lipschitz": ("max_value",),
    "MaxNorm": ("max_value", "attach"),
    "NormBudget": ("max_value", "multiplier", "violation", "satisfied"),
    "NormPenalty": ("strength",),
    "Projection": ("onto",),
    "HullDataModule": ("true_norm",),
    "GraphDataModule": ("from_csv", "from_edges", "from_networkx", "node_index", "distance"),
    "GraphDistance": (
        "distance",
        "forward",
        "pairwise",
        "topk",
        "node_index",
        "labels",
        "report",
        "as_lower_bound",
        "from_state_dict",
        "load_from_checkpoint",
    ),
}


def call(name: str, thing: object) -> str:
    if isinstance(thing, property):
        return name
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    if inspect.isclass(thing) and (
        thing.__init__ is object.__init__ or name in ("Handle", "Index")
    ):
        kept = []
    return name + str(inspect.Signature(kept))


def markdown(docstring: str) -> str:
    text, _, example = docstring.partition("\nExample:\n")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", text.replace("\nArgs:\n", "\n"))
    text = text.replace("\nReturns:\n    ", "\nReturns: ")
    return text.strip() + (
        f"\n\n```pycon\n{inspect.cleandoc(chr(10) + example)}\n```" if example else ""
    )


def page() -> str:
    parts, seen = ["# API reference", "Built from the docstrings by `docs/build_api.py`."], set()
    for suffix in MODULES:
        module = importlib.import_module("torch_normnets" + suffix)
        parts.append(f"## {module.__name__}")
        for name in getattr(module, "__all__", ["MLP"]):
            thing = getattr(module, name)
            if inspect.ismodule(thing) or thing in seen:
                continue
            seen.add(thing)
            parts += [f"### {name}", f"`{call(name, thing)}`", markdown(inspect.getdoc(thing))]
            for member in MEMBERS.get(name, ()):
                found = getattr(thing, member)
                parts += [
                    f"#### `{call(f'{name}.{member}', found)}`",
                    markdown(inspect.getdoc(found)),
                ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""Where the hidden units of known layers lie."""

from typing import NamedTuple

from torch import Tensor, nn

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BY_ROW = (nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.EmbeddingBag)


class Layout(NamedTuple):
    axis: int = 0
    """The axis that counts the units."""
    stacks: int = 1
    """Equal parts of axis 0 that each have their own units: experts, or transposed groups."""


def is_kind(thing: object, *class_names: str) -> bool:
    """`isinstance` by name, for classes of packages that we do not import."""
    return any(base.__name__ in class_names for base in type(thing).__mro__)


def known_layout(layer: nn.Module, attribute: str, name: str, x: Tensor) -> Layout | None:
    """None unless `x`, whose full name is `name`, is a weight of a known layer."""
    if attribute == "weight":
        is_router = type(layer).__name__.endswith("Router") and x.ndim == 2
        if isinstance(layer, _BY_ROW) or (is_router and len(x) == getattr(layer, "num_experts", 0)):
            return Layout()
        if isinstance(layer, _TRANSPOSED):
            return Layout(1, layer.groups)
        if is_kind(layer, "Conv1D") and hasattr(layer, "nf"):
            return Layout(1)
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)) and attribute.startswith("weight_"):
        return Layout()
    if isinstance(layer, nn.MultiheadAttention) and attribute.endswith("_proj_weight"):
        return Layout()
    # Hugging Face's experts say which way round they are stored.
    if type(layer).__name__.endswith("Experts") and hasattr(layer, "is_transposed") and x.ndim == 3:
        return Layout(2 if layer.is_transposed else 1, len(x))
    # PEFT keeps a token in each column of A, and B is a linear layer.
    holder = name.rpartition(".")[0].rpartition(".")[2]
    return {"lora_embedding_A": Layout(1), "lora_embedding_B": Layout()}.get(holder)

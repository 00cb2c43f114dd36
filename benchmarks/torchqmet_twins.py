"""Each head beside its torchqmet counterpart of equal size, with equal weights where possible."""

from types import ModuleType

import torch
from torch import nn

import torch_normnets as tn

HEADS = ("Deep", "Wide", "Wide symmetric", "Concave Deep", "IQE", "PQE", "MRN")


def ours(name: str, features: int) -> tn.Distance:
    return {
        "Deep": lambda: tn.NormDistance(tn.DeepNorm(features)),
        "Wide": lambda: tn.NormDistance(tn.WideNorm(features)),
        "Wide symmetric": lambda: tn.NormDistance(tn.WideNorm(features, symmetric=True)),
        "Concave Deep": lambda: tn.ConcaveDistance(tn.DeepNorm(features)),
        "IQE": lambda: tn.IQE(features),
        "PQE": lambda: tn.PQE(features),
        "MRN": lambda: tn.MRN(features, hidden=176),
    }[name]()


@torch.no_grad()
def theirs(torchqmet: ModuleType, name: str, head: tn.Distance) -> nn.Module:
    """The counterpart of `head`. If they share a definition, their values are checked to agree."""
    features = head.in_features
    if name == "IQE":
        twin = torchqmet.IQE(features, 16)
    elif name == "PQE":
        twin = torchqmet.PQE(features, 4)
    elif name == "MRN":
        twin = torchqmet.MRNFixed(features)
        halves = zip(head.first.weight.chunk(2), head.first.bias.chunk(2), head.last, strict=True)
        # torchqmet takes the root of a mean over 16 where we take that of a sum, hence the 4.
        networks = ((twin.sym_proj, 4), (twin.asym_proj, 1))
        for (network, gain), (weight, bias, last) in zip(networks, halves, strict=True):
            network[0].load_state_dict({"weight": weight, "bias": bias})
            network[2].weight.copy_(gain * last.T)
    elif name.startswith("Wide"):
        twin = torchqmet.WideNorm(features, 32, 32, symmetric=head.norm.symmetric, transforms=())
        if not head.norm.symmetric:
            return twin  # the paper's asymmetric form is another function
        twin.w.weight.copy_(head.norm.weight.view(32, 32, -1).transpose(0, 1).flatten(0, 1))
    else:
        concave = ("concave_activation",) if name == "Concave Deep" else ()
        twin = torchqmet.DeepNorm(features, 64, transforms=concave)
        layers = [twin.u0, *twin.us_after_first, *twin.ws_after_first]
        weights = [*head.norm.weight.chunk(3), *head.norm.mixing]
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.copy_(weight)
        if concave:
            slopes, offsets = head.lines()
            twin.transforms[0].raw_ms.copy_((slopes.T / 2).logit())
            twin.transforms[0].raw_bs_after_first.copy_(offsets[1:].T.expm1().log())
    if hasattr(twin.reduction, "raw_alpha"):
        twin.reduction.raw_alpha.fill_(getattr(head, "norm", head).pooling.max_logit.item())

    x, y = torch.randn(2, 32, features)
    if name == "PQE":  # its weights are the product of four matrices
        head.pooling.weight.copy_(twin.reduction(torch.eye(head.num_components)))
    # torchqmet's IQE goes from x to y as ours does. Its other heads go from y to x.
    expected = twin(x[:, None], y) if name == "IQE" else twin(y, x[:, None])
    torch.testing.assert_close(head.pairwise(x, y), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(head(x, y), expected.diagonal(), rtol=1e-4, atol=1e-5)
    return twin

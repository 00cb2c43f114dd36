"""Every head and option, for the shared harness. A new head is one line here and its reference."""

from functools import partial

import numpy as np
import torch
from scipy.special import expit

import torch_normnets as tn

FEATURES = 8
POOLINGS = ("sum", "mean", "max", "weighted", "maxmean")
BOTH = {"symmetric": True, "definite": True}

deep = partial(tn.DeepNorm, FEATURES, hidden=(6, 4, 5))
wide = partial(tn.WideNorm, FEATURES, components=3, component_size=4)
polyhedral = partial(tn.PolyhedralNorm, FEATURES, facets=7)

NORMS = {
    "mahalanobis": partial(tn.MahalanobisNorm, FEATURES),
    "mahalanobis-rank-definite": partial(tn.MahalanobisNorm, FEATURES, rank=2, definite=True),
    "deep-one-layer": partial(deep, hidden=(5,)),
    "deep-maxrelu": partial(deep, activation="maxrelu"),
    **{f"deep-{pooling}": partial(deep, pooling=pooling) for pooling in POOLINGS},
    **{f"wide-{pooling}": partial(wide, pooling=pooling) for pooling in POOLINGS},
    "polyhedral": polyhedral,
    **{
        f"{name}-{'-'.join(options)}": partial(make, **options)
        for name, make in {"deep": deep, "wide": wide, "polyhedral": polyhedral}.items()
        for options in ({"symmetric": True}, {"definite": True}, BOTH)
    },
}


def around(wrapper, make_norm, **options):
    return lambda **factory: wrapper(make_norm(**factory), **options)


iqe = partial(tn.IQE, FEATURES, component_size=4)
DISTANCES = {
    **{name: around(tn.NormDistance, make) for name, make in NORMS.items()},
    "wrapped-both": around(tn.NormDistance, wide, **BOTH),
    "wrapped-definite-norm": around(tn.NormDistance, NORMS["deep-definite"], **BOTH),
    "concave-deep": around(tn.ConcaveDistance, deep),
    "concave-wide-both": around(tn.ConcaveDistance, NORMS["wide-symmetric-definite"], pieces=3),
    "concave-deep-symmetric": around(tn.ConcaveDistance, NORMS["deep-symmetric"], pieces=2),
    "concave-polyhedral-both": around(tn.ConcaveDistance, polyhedral, pieces=1, **BOTH),
    "iqe": iqe,
    "iqe-sum": partial(iqe, component_size=8, pooling="sum"),
    "iqe-single": partial(iqe, component_size=1),
    "iqe-both": partial(iqe, **BOTH),
    "pqe": partial(tn.PQE, FEATURES),
    "pqe-both": partial(tn.PQE, FEATURES, **BOTH),
    "mrn": partial(tn.MRN, FEATURES),
    "mrn-groups-both": partial(tn.MRN, FEATURES, groups=2, **BOTH),
    "mrn-networks": partial(tn.MRN, FEATURES, groups=3, hidden=5),
}

# One of each formula and code path, for the slower checks.
REPRESENTATIVES = [
    "mahalanobis",
    "deep-maxrelu",
    "deep-symmetric-definite",
    "wide-maxmean",
    "wide-symmetric",
    "polyhedral",
    "concave-deep",
    "iqe-both",
    "pqe",
    "mrn",
    "mrn-networks",
]


@torch.no_grad()
def scrambled(head, seed=0, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in head.parameters():
        parameter.copy_(scale * torch.randn(parameter.shape, generator=generator))
    return head


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def reference(head, x, y):
    """One distance, by loops over the published formulas in float64."""
    x, y = array(x), array(y)
    value = one_way(head, x, y)
    if head.symmetric and not (hasattr(head, "norm") and head.norm.symmetric):
        value += one_way(head, y, x)
    return gain(head) * (value + floor(head) * np.linalg.norm(y - x))


def gain(head):
    return 1 if head.gain_terms is None else np.exp(96 * array(head.gain_terms).mean())


def floor(head):
    return np.logaddexp(0, head.raw_floor.item()) + 1e-12 if head.definite else 0


def pooled(pooling, h):
    h = np.asarray(h)
    if pooling.kind == "weighted":
        return np.abs(array(pooling.weight)) @ h
    if pooling.kind == "maxmean":
        alpha = expit(pooling.max_logit.item())
        return alpha * h.max() + (1 - alpha) * h.mean()
    return getattr(h, pooling.kind)()


def relu(x):
    return np.maximum(x, 0)


def one_way(head, x, y):
    if isinstance(head, tn.NormDistance):
        return norm_reference(head.norm, y - x, partial(bent, head))
    if getattr(head, "hidden", None):
        x, y = mrn_features(head, x), mrn_features(head, y)
    slices = zip(*(np.split(v, head.num_components) for v in (x, y)), strict=True)
    formula = {tn.IQE: union_length, tn.PQE: poisson, tn.MRN: residual}[type(head)]
    return pooled(head.pooling, [formula(a, b) for a, b in slices])


def union_length(x, y):
    cuts = np.sort(np.concatenate([x, y]))
    return sum(b - a for a, b in zip(cuts, cuts[1:], strict=False) if any((x <= a) & (b <= y)))  # noqa: RUF007


def poisson(x, y):
    return -np.expm1(-relu(y - x).mean())


def residual(x, y):
    half = len(x) // 2
    return np.linalg.norm((x - y)[:half]) + relu((y - x)[half:].max())


def mrn_features(head, x):
    units = np.split(relu(array(head.first.weight) @ x + array(head.first.bias)), 2)
    f, g = ((h @ last).reshape(-1, 16) for h, last in zip(units, array(head.last), strict=True))
    return np.hstack([f, g]).ravel()


def bent(head, h):
    if not isinstance(head, tn.ConcaveDistance):
        return h
    drops, knots = np.abs(array(head.slope_drops)), np.abs(array(head.knot_gaps)).cumsum(0)
    return drops[-1] * h + (drops[:-1] * np.minimum(h, knots)).sum(0)


def norm_reference(norm, x, bend=lambda h: h):
    value = pooled(norm.pooling, bend(norm_components(norm, x)))
    if norm.symmetric and isinstance(norm, tn.DeepNorm):
        value += pooled(norm.pooling, bend(norm_components(norm, -x)))
    return gain(norm) * (value + floor(norm) * np.linalg.norm(x))


def norm_components(norm, x):
    z = array(norm.weight) @ x
    if isinstance(norm, tn.DeepNorm):
        h, *skips = np.split(z, np.cumsum(norm.hidden)[:-1])
        for layer, skip in enumerate(skips):
            if norm.activation == "maxrelu":
                (a, b), (alpha, beta) = np.split(h, 2), np.split(abs(array(norm.slopes[layer])), 2)
                h = np.concatenate([np.maximum(a, b), alpha * relu(a) + beta * relu(b)])
            else:
                h = relu(h)
            h = np.abs(array(norm.mixing[layer])) @ h + skip
        return relu(h)
    z = np.abs(z) if norm.symmetric else relu(z)
    if isinstance(norm, tn.WideNorm):
        count = norm.num_components
        return np.array([np.linalg.norm(z[i::count]) for i in range(count)])
    return z

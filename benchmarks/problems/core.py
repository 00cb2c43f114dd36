"""Eleven problems as people meet them. The rule is tuned on these."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.problems.problem import (
    TRAIN,
    Problem,
    X,
    Y,
    adam,
    exact,
    mlp,
    pretrained,
    sampled,
)


def noisy():
    """A limit of 0.05, measured with zero-mean noise of sd 0.15."""
    x = nn.Parameter(torch.zeros(1))
    cost = lambda: (x - 1).square().sum()
    batch = lambda t: (cost(), x + 0.15 * torch.randn(1), None)
    return Problem(torch.optim.SGD([x], 0.01), [0.05], 4000, batch, lambda: (x, cost()), slack=0.25)


def rare():
    """A rate of at most 0.5%, seen in batches of 8."""
    w = nn.Parameter(torch.tensor([-3.0]))
    cost = lambda: (w.sigmoid() - 0.2).square().sum()
    batch = lambda t: (cost(), w.sigmoid(), (torch.rand(8, 1) < w.sigmoid()).float().mean(0))
    return Problem(adam([w], 1e-2), [0.005], 4000, batch, lambda: (w.sigmoid(), cost()), slack=0.4)


def parity():
    """Four groups of 60, 30, 8 and 2%, in batches of 32. NaN marks an absent group."""
    n = 40_000
    group = torch.multinomial(torch.tensor([0.6, 0.3, 0.08, 0.02]), n, True)
    x = torch.randn(n, 6)
    x[:, 0] += torch.tensor([0.5, 0, -0.7, -1.3])[group]
    y = (x[:, 0] + 0.5 * x[:, 1] + 0.5 * torch.randn(n) > 0).float()
    member, net = F.one_hot(group).float(), nn.Linear(10, 1)
    x = torch.cat([x, member], 1)

    def gaps(p, rows):
        count = member[rows].sum(0)
        return (p.mean() - p @ member[rows] / count.clamp(min=1)).where(count > 0, torch.nan)

    def on(rows):
        z = net(x[rows])[:, 0]
        loss = F.binary_cross_entropy_with_logits(z, y[rows])
        return loss, gaps(z.sigmoid(), rows), gaps((z > 0).float(), rows)

    return Problem(adam(net.parameters(), 1e-2), [0.05] * 4, 3000, *sampled(on, n, 32), slack=0.5)


def false_positives():
    """At most 5% in each of two groups, with a hinge as the stand-in."""
    n = 20_000
    second, x, net = torch.rand(n) < 0.3, torch.randn(n, 5), nn.Linear(6, 1)
    x[:, 0] += 1.5 * second
    y = (x[:, 0] + x[:, 1] + 0.5 * torch.randn(n) > 0).float()
    x = torch.cat([x, second[:, None].float()], 1)
    negative = torch.stack([(y == 0) & second, (y == 0) & ~second]).float()

    def on(rows):
        z, share = net(x[rows])[:, 0], F.normalize(negative[:, rows], p=1)
        loss = F.binary_cross_entropy_with_logits(z, y[rows])
        return loss, share @ (1 + z).relu(), share @ (z > 0).float()

    optimizer = adam(net.parameters(), 1e-2)
    return Problem(optimizer, [0.05] * 2, 2500, *sampled(on, n, 256), slack=0.15)


class Gated(nn.Linear):
    """Hard-concrete gates on the inputs (Louizos et al., 2018); their median without gradients."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gate = nn.Parameter(0.85 + 0.01 * torch.randn(inputs))

    def density(self):
        return torch.sigmoid(self.gate + 2 / 3 * math.log(11)).mean()

    def forward(self, x):
        noise = torch.rand_like(self.gate).logit(1e-6) if torch.is_grad_enabled() else 0
        gates = (torch.sigmoid(1.5 * (self.gate + noise)) * 1.2 - 0.1).clamp(0, 1)
        return super().forward(x * gates)


def sparsity():
    """A density of 30% in each layer (Gallego-Posada et al., 2022). The cost is the test error."""
    net = nn.Sequential(Gated(64, 128), nn.ReLU(), Gated(128, 64), nn.ReLU(), Gated(64, 10))
    layers = net[::2]
    density = lambda: torch.stack([layer.density() for layer in layers])
    weights = [p for layer in layers for p in (layer.weight, layer.bias)]
    groups = [{"params": weights}, {"params": [layer.gate for layer in layers], "lr": 1e-2}]

    def batch(t):
        rows = torch.randint(TRAIN, (64,))
        return F.cross_entropy(net(X[rows]), Y[rows]), density(), None

    truth = lambda: (density(), (net(X[TRAIN:]).argmax(1) != Y[TRAIN:]).float().mean())
    return Problem(adam(groups, 2e-3), [0.3] * 3, 3000, batch, truth, slack=0.1, floor=0.015)


def kl_to_reference():
    """A short fine-tuning that must stay within 0.05 nats of where it began."""
    net = pretrained(mlp(64, 64, 10), 40, smoothing=0.2)
    reference = net(X).detach().log_softmax(-1)

    def on(rows):
        log_p = net(X[rows]).log_softmax(-1)
        kl = (log_p.exp() * (log_p - reference[rows])).sum(-1).mean()
        return F.nll_loss(log_p, (Y[rows] + 1) % 10), kl[None]

    return Problem(adam(net.parameters(), 1e-3), [0.05], 200, *sampled(on, len(X), 32), slack=0.15)


def _vae(limited, limit):
    encoder, decoder = mlp(64, 64, 16), mlp(8, 64, 64)

    def on(rows):
        x = X[rows]
        mean, log_variance = encoder(x).chunk(2, -1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        terms = {
            "kl": (mean**2 + log_variance.exp() - 1 - log_variance).sum(-1).mean() / 2,
            "error": (decoder(z) - x).square().sum(-1).mean(),
        }
        quantity = terms.pop(limited)[None]
        return terms.popitem()[1], quantity

    optimizer = adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    return Problem(optimizer, [limit], 1500, *sampled(on, len(X), 64))


def geco():
    """The least KL at a given reconstruction error. The loss starts near zero."""
    return _vae("error", 2.0)


def rate():
    """The least reconstruction error at 3 nats."""
    return _vae("kl", 3.0)


def boundary_values():
    """A network that solves u'' = f, with both ends as equalities. The cost is its error."""
    net = mlp(1, 32, 32, 1, activation=nn.Tanh)
    grid, ends = torch.linspace(0, 1, 48)[:, None], torch.tensor([[0.0], [1.0]])
    wave = torch.sin(2 * math.pi * grid)
    answer = wave + grid + 1

    def batch(t):
        x = grid.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (bend + 4 * math.pi**2 * wave).square().mean(), net(ends)[:, 0], None

    truth = lambda: (net(ends)[:, 0], (net(grid) - answer).norm() / answer.norm())
    optimizer = adam(net.parameters(), 3e-3)
    return Problem(optimizer, [1.0, 2.0], 1500, batch, truth, "equals", slack=0.01, floor=0.003)


def outage():
    """The limit cannot be met in steps 500 to 999, and then can again."""
    w = nn.Parameter(torch.zeros(10))
    cost, size = lambda: (w - 3 / 10**0.5).square().sum(), lambda: w.square().sum()[None]
    batch = lambda t: (cost(), size() + 2 * (500 <= t < 1000), None)
    return Problem(adam([w], 1e-2), [1.0], 2500, batch, lambda: (size(), cost()))


def large_units():
    """A quantity in thousands, under SGD with momentum."""
    w = nn.Parameter(torch.zeros(10))
    on = lambda: ((w - 3 / 10**0.5).square().sum(), 1e3 * w.square().sum()[None])
    return Problem(torch.optim.SGD([w], 1e-2, momentum=0.9), [1e3], 600, *exact(on), unit=1e-6)


PROBLEMS = [
    *(noisy, rare, parity, false_positives, sparsity, kl_to_reference),
    *(geco, rate, boundary_values, outage, large_units),
]

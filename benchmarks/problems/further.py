"""Eleven problems of other kinds. The rule is tuned on these too."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.problems.problem import TRAIN, Problem, X, Y, adam, exact, mlp, sampled


def safe_rl():
    """REINFORCE with a limit on an episode's harm. The loss is a surrogate whose mean is zero."""
    states, actions, horizon, episodes = 12, 4, 6, 32
    moves = torch.randn(states, actions, states).mul(2).softmax(-1)
    reward = torch.rand(states, actions)
    harm = (reward + 0.2 * torch.randn(states, actions) > 0.65).float()
    harm[:, 0] = 0
    logits = nn.Parameter(torch.zeros(states, actions))

    def batch(t):
        log_p = logits.log_softmax(-1)
        joint = (log_p.detach().exp()[..., None] * moves).flatten(1).cumsum(1)
        state, visited = torch.randint(states, (episodes,)), []
        for draw in torch.rand(horizon, episodes, 1):
            outcome = (joint[state, :-1] < draw).sum(1)
            visited.append(state * actions + outcome // states)
            state = outcome % states
        likelihood, gains, harms = (
            x.take(torch.stack(visited)).sum(0) for x in (log_p, reward, harm)
        )
        surrogate = lambda x: (likelihood * (x - x.mean())).mean()
        return -surrogate(gains), surrogate(harms)[None], harms.mean()[None]

    def truth():
        policy, share, visits = logits.softmax(-1), torch.full((states,), 1 / states), 0
        for _ in range(horizon):
            visits = visits + share[:, None] * policy
            share = torch.einsum("s,sa,sat->t", share, policy, moves)
        return (visits * harm).sum()[None], (visits * (1 - reward)).sum()

    return Problem(adam([logits], 2e-2), [1.0], 1200, batch, truth, slack=0.1)


def entropy_target():
    """A Gaussian policy keeps an entropy of −2, as in soft actor-critic. Values are near 100."""
    net, best = mlp(4, 32, 4), torch.randn(4, 2) / 2
    states = torch.randn(4000, 4)

    def on(rows):
        mean, log_sd = net(states[rows]).chunk(2, -1)
        action = mean + log_sd.exp() * torch.randn_like(mean)
        regret = 5 * (action - states[rows] @ best).square().sum(-1).mean()
        return regret, (log_sd + math.log(2 * math.pi * math.e) / 2).sum(-1).mean()[None]

    regret, truth = sampled(on, len(states), 64)

    def batch(t):
        loss, entropy, _ = regret(t)
        return loss - 100, entropy, None

    return Problem(adam(net.parameters(), 3e-3), [-2.0], 1500, batch, truth, "min_value")


def cvar():
    """The best return whose worst 5% of months lose at most 4% (Rockafellar and Uryasev, 2000)."""
    risk = torch.linspace(0.01, 0.1, 10)
    shocks = torch.distributions.StudentT(4.0).sample((20_000, 11))
    returns = 0.25 * risk + risk * (0.5 * shocks[:, :1] + 0.6 * shocks[:, 1:])
    logits, threshold = nn.Parameter(torch.zeros(10)), nn.Parameter(torch.zeros(1))

    def on(rows):
        gains = returns[rows] @ logits.softmax(0)
        return -gains.mean(), threshold / 10 + (-gains - threshold / 10).relu().mean() / 0.05

    optimizer = adam([logits, threshold], 1e-2)
    return Problem(optimizer, [0.04], 2000, *sampled(on, len(returns), 256), slack=0.1)


def compute_budget():
    """A router sends each digit to a cheap or a dear network, within 3 million operations."""
    cheap, dear, router = mlp(64, 2, 10), mlp(64, 48, 10), nn.Linear(64, 1)

    def on(rows):
        x, y = X[rows], Y[rows]
        losses = [F.cross_entropy(net(x), y, reduction="none") for net in (cheap, dear)]
        share = router(x)[:, 0].sigmoid()
        return torch.lerp(*losses, share).mean(), (1e6 + 9e6 * share.mean())[None]

    optimizer = adam([p for net in (cheap, dear, router) for p in net.parameters()], 5e-3)
    return Problem(optimizer, [3e6], 1500, *sampled(on, len(X), 64), floor=0.03, unit=1e-14)


def drift():
    """The loss pulls ever harder, so the right multiplier grows thirtyfold."""
    w, now = nn.Parameter(torch.zeros(10)), [0]
    cost = lambda: 30 ** (now[0] / 2000) * (w - 3 / 10**0.5).square().sum()
    size = lambda: w.square().sum()[None]

    def batch(t):
        now[0] = t
        return cost(), size() + 0.1 * torch.randn(1), None

    return Problem(adam([w], 1e-2), [1.0], 2000, batch, lambda: (size(), cost()))


def competing():
    """Two limits pull one regression toward other targets, and a third is never reached."""
    x, w = torch.randn(5000, 8), nn.Parameter(torch.zeros(8))
    axes = torch.eye(8)
    targets = x @ torch.stack([3 * axes[0], axes[1], -axes[1], axes[2]], 1)

    def on(rows):
        errors = ((x[rows] @ w)[:, None] - targets[rows]).square().mean(0)
        return errors[0], errors[1:] * torch.tensor([1, 100, 1])

    return Problem(adam([w], 1e-2), [1.3, 130, 20], 2000, *sampled(on, len(x), 64), unit=0.1)


def sgd_with_decay():
    """SGD with momentum and a cosine schedule, while a hidden layer's activity stays at 0.1."""
    body, head = nn.Linear(64, 48), nn.Linear(48, 10)

    def on(rows):
        hidden = body(X[rows]).relu()
        return F.cross_entropy(head(hidden), Y[rows]), hidden.mean()[None]

    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1200)
    return Problem(optimizer, [0.1], 1200, *sampled(on, TRAIN, 32), floor=0.01, scheduler=scheduler)


def tightening():
    """A limit on the squared weights falls from ten times its final value, over half the run."""
    net = mlp(64, 32, 10)
    size = lambda: sum(layer.weight.square().sum() for layer in net[::2])[None]
    on = lambda rows: (F.cross_entropy(net(X[rows]), Y[rows]), size())
    parts, schedule = sampled(on, TRAIN, 64), lambda t: 10 ** max(0, 1 - t / 750)
    return Problem(adam(net.parameters(), 1e-2), [40.0], 1500, *parts, unit=1e-4, schedule=schedule)


def zero_limit():
    """A quadratic programme written as Cx − b ≤ 0, so the limit says nothing of the scale."""
    root, c = torch.randn(20, 40), torch.randn(4, 20) / 20**0.5
    a, x = root @ root.T / 40, nn.Parameter(torch.zeros(20))
    answer = c.pinverse() @ torch.ones(4)
    free = answer + a.inverse() @ c.T @ torch.tensor([0.1, 1.0, 1.5, 4.0])
    on = lambda: ((x - free) @ a @ (x - free) / 2, c @ x - 1)
    return Problem(torch.optim.SGD([x], 0.1), [0.0] * 4, 600, *exact(on), slack=0.01)


def far_from_zero():
    """A temperature must equal 300, and all that the model can change is a degree or two."""
    w = nn.Parameter(torch.zeros(5))
    cost, heat = lambda: (w - 1).square().sum(), lambda: 299.5 + w.tanh().sum()[None] / 2
    batch = lambda t: (cost(), heat() + 0.1 * torch.randn(1), None)
    truth = lambda: (heat(), cost())
    return Problem(adam([w], 1e-2), [300.0], 1500, batch, truth, "equals", slack=2e-4)


def linear_programme():
    """A linear loss and linear limits, around which the textbook rule circles."""
    prices, uses = torch.rand(12) + 0.5, torch.rand(3, 12) + 0.1
    logits = nn.Parameter(torch.zeros(12))

    def on():
        amounts = logits.sigmoid()
        return prices @ (1 - amounts), uses @ amounts

    return Problem(adam([logits], 2e-2), [2.0] * 3, 1500, *exact(on))


PROBLEMS = [
    *(safe_rl, entropy_target, cvar, compute_budget, drift, competing),
    *(sgd_with_decay, tightening, zero_limit, far_from_zero, linear_programme),
]

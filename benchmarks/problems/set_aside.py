"""Eleven problems that are run only to report. Never tune the rule on them."""

import functools
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.problems.problem import Problem, X, Y, adam, exact, mlp, pretrained, sampled


@functools.cache
@torch.no_grad()
def _read_by_distilgpt2():
    """Its last states on Python's manual, the next tokens, and the output weights of those."""
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(name)(text[:40_000], verbose=False)["input_ids"]
    tokens, model = torch.tensor(tokens[: 48 * 65]).view(48, 65), AutoModel.from_pretrained(name)
    used, following = tokens[:, 1:].flatten().unique(return_inverse=True)
    return model(tokens[:, :-1]).last_hidden_state.flatten(0, 1), following, model.wte.weight[used]


def language_model():
    """DistilGPT2 learns Python's manual, by an adapter before its output, within 0.1 nats."""
    with torch.random.fork_rng([]):
        states, following, output = _read_by_distilgpt2()
    reference, states = (states @ output.T).log_softmax(-1), F.normalize(states - states.mean(0))
    down, up = nn.Linear(768, 16), nn.Parameter(torch.zeros(16, 768))

    def on(rows):
        log_p = (reference[rows] + 10 * down(states[rows]) @ (up @ output.T)).log_softmax(-1)
        kl = (log_p.exp() * (log_p - reference[rows])).sum(-1).mean()
        return F.nll_loss(log_p, following[rows]), kl[None]

    optimizer = adam([*down.parameters(), up], 2e-3)
    return Problem(optimizer, [0.1], 300, *sampled(on, len(states), 64), slack=0.15)


def control_effort():
    """A feedback law steers a point mass home with a limited effort."""
    policy, starts = mlp(2, 16, 1, activation=nn.Tanh), torch.randn(2000, 2)
    motion, push = torch.tensor([[1, 0], [0.4, 1]]), torch.tensor([0, 0.4])

    def on(rows):
        state, miss, effort = starts[rows], 0, 0
        for _ in range(5):
            action = policy(state)
            state = state @ motion + action * push
            miss, effort = miss + state.square().mean(), effort + action.square().mean()
        return miss, effort[None]

    return Problem(adam(policy.parameters(), 5e-3), [2.0], 800, *sampled(on, len(starts), 32))


def load_balance():
    """None of four unequal experts may get more than 28% of the digits."""
    router, experts = nn.Linear(64, 4), nn.Linear(64, 40)
    handicap = torch.tensor([0, 0.1, 0.3, 0.6])

    def on(rows):
        logits, share = experts(X[rows]).view(-1, 10, 4), router(X[rows]).softmax(-1)
        losses = F.cross_entropy(logits, Y[rows, None].expand(-1, 4), reduction="none") + handicap
        return (share * losses).sum(1).mean(), share.mean(0)

    optimizer = adam([*router.parameters(), *experts.parameters()], 5e-3)
    return Problem(optimizer, [0.28] * 4, 1500, *sampled(on, len(X), 64), slack=0.1)


def coverage():
    """The narrowest prediction intervals that hold 90% of the targets."""
    x, net = torch.rand(10_000, 1) * 4 - 2, mlp(1, 32, 2)
    y = x[:, 0].sin() + (0.1 + 0.2 * x[:, 0].abs()) * torch.randn(len(x))

    def on(rows):
        centre, width = net(x[rows]).unbind(1)
        margin = F.softplus(width) - (y[rows] - centre).abs()
        covered = (margin > 0).float().mean()
        return F.softplus(width).mean(), (margin * 10).sigmoid().mean()[None], covered[None]

    parts = sampled(on, len(x), 128)
    return Problem(adam(net.parameters(), 3e-3), [0.9], 1500, *parts, "min_value", slack=0.015)


def churn():
    """A new classifier may disagree with a weak old one on 8% of the digits."""
    old, net = pretrained(nn.Linear(64, 10), 10)(X).argmax(1), mlp(64, 48, 10)

    def on(rows):
        logits = net(X[rows])
        changed = (logits.argmax(1) != old[rows]).float().mean()
        stand_in = F.cross_entropy(logits, old[rows])
        return F.cross_entropy(logits, Y[rows]), stand_in[None], changed[None]

    return Problem(adam(net.parameters(), 3e-3), [0.08], 1500, *sampled(on, len(X), 64), slack=0.15)


def fisher_critic():
    """A critic whose second moment must equal 1 (Mroueh and Sercu, 2017). The loss is unbounded."""
    real, fake, critic = torch.randn(5000, 4) + 0.5, 1.5 * torch.randn(5000, 4), mlp(4, 32, 1)

    def on(rows):
        first, second = critic(real[rows]), critic(fake[rows])
        return (second - first).mean(), ((first**2 + second**2).mean() / 2)[None]

    parts = sampled(on, len(real), 64)
    return Problem(adam(critic.parameters(), 2e-3), [1.0], 1200, *parts, "equals")


def every_class():
    """The smallest weights with which each digit has a loss of at most 0.3, under RMSprop."""
    net, member = nn.Linear(64, 10), F.one_hot(Y).float()

    def on(rows):
        losses = F.cross_entropy(net(X[rows]), Y[rows], reduction="none")
        return net.weight.square().mean(), losses @ F.normalize(member[rows], p=1, dim=0)

    optimizer = torch.optim.RMSprop(net.parameters(), 3e-3)
    return Problem(optimizer, [0.3] * 10, 1500, *sampled(on, len(X), 128), slack=0.1, unit=0.01)


def heavy_tails():
    """Spending is limited in the mean, and each purchase has a log-normal price."""
    w = nn.Parameter(torch.zeros(6))
    cost, spending = lambda: (-w).exp() @ torch.arange(1.0, 7), lambda: w.exp().sum()[None]
    batch = lambda t: (cost(), (w + 1.5 * torch.randn(6) - 1.125).exp().sum()[None], None)
    return Problem(adam([w], 5e-3), [2.0], 3000, batch, lambda: (spending(), cost()), slack=0.1)


def quasimetric():
    """Distances are pushed apart while each step round a ring costs 1 (Wang et al., 2023)."""
    points = nn.Parameter(0.1 * torch.randn(24, 16))
    distance = lambda a, b: (b - a).relu().sum(-1)

    def on(rows):
        spread = F.softplus(24 - distance(points[rows // 24], points[rows % 24]), beta=0.1).mean()
        return spread, (distance(points, points.roll(1, 0)) - 1).relu().square().mean()[None]

    return Problem(adam([points], 1e-2), [0.0625], 1500, *sampled(on, 24 * 24, 64), slack=0.1)


def monotone():
    """A regression that should rise may fall by 0.01 in all. AdamW, with warm-up and decay."""
    x, net = torch.rand(4000, 1) * 2 - 1, mlp(1, 32, 32, 1)
    y, grid = (
        x + 0.4 * (6 * x).sin() + 0.1 * torch.randn_like(x),
        torch.linspace(-1, 1, 33)[:, None],
    )

    def on(rows):
        return F.mse_loss(net(x[rows]), y[rows]), (-net(grid).diff(dim=0)).relu().sum(0)

    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=1200)
    return Problem(optimizer, [0.01], 1200, *sampled(on, len(x), 64), slack=0.25, scheduler=cycle)


def moments():
    """The distribution of most entropy with a given mean and second moment, under plain SGD."""
    logits, values = nn.Parameter(torch.zeros(21)), torch.linspace(-2, 2, 21)

    def on():
        p = logits.softmax(0)
        return p @ (21 * p).log(), p @ torch.stack([values, values**2], 1)

    return Problem(torch.optim.SGD([logits], 0.3), [0.5, 0.6], 1500, *exact(on), "equals", 0.02)


PROBLEMS = [
    *(language_model, control_effort, load_balance, coverage, churn, fisher_critic),
    *(every_class, heavy_tails, quasimetric, monotone, moments),
]

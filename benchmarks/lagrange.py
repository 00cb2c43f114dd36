"""Does LagrangeConstraint need tuning? Its defaults beside Cooper at its best rate."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor, nn

from benchmarks.digits import IMAGES
from benchmarks.timing import geometric_mean, parser, peer, row, table
from torch_normnets import LagrangeConstraint

SEED = 7
SCALES = (1e-2, 1.0, 1e2)
RATES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


class Problem(nn.Module):
    """`forward` gives the loss, the differentiable quantity, and the true quantity."""

    limit: Tensor
    window: int
    """Steps to average over, so that sampling noise alone does not miss by 2%."""

    def optimizer(self, scale: float) -> torch.optim.Optimizer:
        raise NotImplementedError

    def placed(self, device: str) -> "Problem":
        """`to(device)`, for the limit and the data too."""
        for name, value in {"limit": self.limit, **vars(self)}.items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(device))
        return self.to(device)


class VAE(Problem):
    """A limit of 3 nats on the KL term of a VAE of 256 digits."""

    limit, window = torch.tensor(3.0), 100

    def __init__(self) -> None:
        super().__init__()
        self.x = IMAGES[:256]
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 64))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(self.x).chunk(2, -1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(-1).mean() / 2
        return 64 * nn.functional.binary_cross_entropy_with_logits(logits, self.x), kl, kl.detach()

    def optimizer(self, scale: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3, fused=True)


class Fairness(Problem):
    """Two groups' rates of positive decisions may differ by at most 0.1."""

    limit, window = torch.tensor(0.1), 10

    def __init__(self) -> None:
        super().__init__()
        group = torch.arange(6000) % 2
        self.x = torch.randn(6000, 8) + (group[:, None] - 0.5) * torch.linspace(1, 0, 8)
        self.y = (self.x @ torch.linspace(1, -0.3, 8) + torch.randn(6000) > 0).float()
        self.contrast = (2 * group - 1) / 3000
        self.classifier = nn.Linear(8, 1)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.classifier(self.x)[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(logits, self.y)
        return loss, logits.sigmoid() @ self.contrast, (logits > 0).float() @ self.contrast

    def optimizer(self, scale: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-2, fused=True)


class QuadraticProgramme(Problem):
    """min ½xᵀAx − bᵀx with Cx ≤ 1, for a b that makes all four constraints active at a known x."""

    limit, window = torch.ones(4), 1

    def __init__(self) -> None:
        super().__init__()
        root = torch.randn(20, 40)
        self.a, self.c = root @ root.T / 40, torch.randn(4, 20) / math.sqrt(20)
        self.answer = self.c.pinverse() @ self.limit
        self.b = self.a @ self.answer + self.c.T @ torch.tensor([0.5, 1.0, 1.5, 2.0])
        self.x = nn.Parameter(torch.zeros(20))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        values = self.c @ self.x
        return self.x @ self.a @ self.x / 2 - self.b @ self.x, values, values.detach()

    def optimizer(self, scale: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1 / scale)


Stepper = Callable[[Problem, float], Callable[[], Tensor]]


def ours(problem: Problem, scale: float) -> Callable[[], Tensor]:
    optimizer, constraint = problem.optimizer(scale), LagrangeConstraint(max_value=problem.limit)

    def step() -> Tensor:
        loss, value, measured = problem()
        optimizer.zero_grad()
        (scale * loss + constraint(value, measured=measured)).backward()
        optimizer.step()
        constraint.step()
        return measured

    return step


def with_cooper(cooper: ModuleType, rate: float) -> Stepper:
    class Constrained(cooper.ConstrainedMinimizationProblem):
        def __init__(self, limit: Tensor) -> None:
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(limit.numel(), device=limit.device)
            self.limit = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self, problem: Problem, scale: float) -> object:
            loss, value, self.measured = problem()
            soft, true = ((x - problem.limit).flatten() for x in (value, self.measured))
            state = cooper.ConstraintState(violation=soft, strict_violation=true)
            return cooper.CMPState(loss=scale * loss, observed_constraints={self.limit: state})

    def make(problem: Problem, scale: float) -> Callable[[], Tensor]:
        cmp = Constrained(problem.limit)
        dual = torch.optim.SGD(cmp.dual_parameters(), rate, maximize=True)
        optimizer = cooper.optim.AlternatingDualPrimalOptimizer(cmp, problem.optimizer(scale), dual)

        def step() -> Tensor:
            optimizer.roll(compute_cmp_state_kwargs={"problem": problem, "scale": scale})
            return cmp.measured

        return step

    return make


def settle(
    kind: type[Problem], stepper: Stepper, scale: float, steps: int, device: str
) -> tuple[float, float]:
    """The step from which the moving mean stays within 2% of the limit, and the final miss."""
    torch.manual_seed(SEED)
    problem = kind().placed(device)
    step = stepper(problem, scale)
    values = (
        torch.stack([step().flatten() for _ in range(steps)]).unfold(0, kind.window, 1).mean(-1)
    )
    misses = (values / problem.limit - 1).abs().amax(-1).nan_to_num(math.inf)
    outside = (misses > 0.02).nonzero()
    first = outside.max().item() + kind.window + 1 if len(outside) else kind.window
    return first if first <= steps else math.inf, misses[-1].item()


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    cooper = peer("cooper")
    table(
        "Steps until the constraint stays within 2%; inf is never in the run.",
        *("problem", "loss scale", "our final miss", "our steps"),
        *("Cooper, one rate for all scales", "Cooper, swept for each scale"),
    )
    for kind in (VAE, Fairness, QuadraticProgramme):
        steps = kind.window + 2 if args.quick else 1500
        results = {
            (scale, rate): settle(kind, with_cooper(cooper, rate), scale, steps, args.device)[0]
            for scale in SCALES
            for rate in {*RATES, *(float(f"{scale * rate:g}") for rate in RATES)}
            if cooper and (rate == 1 or not args.quick)
        }

        def cost(rate: float, results: dict = results, steps: int = steps) -> float:
            return geometric_mean(min(results.get((s, rate), math.inf), 2 * steps) for s in SCALES)

        shared = min(RATES, key=cost)
        for scale in SCALES:
            first, miss = settle(kind, ours, scale, steps, args.device)
            swept = [taken for (at, _), taken in results.items() if at == scale]
            theirs = [results.get((scale, shared), ""), min(swept, default="")]
            row(kind.__name__, f"{scale:g}", f"{miss:.2%}", first, *theirs)


if __name__ == "__main__":
    main()

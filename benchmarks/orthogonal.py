"""`Orthogonal` beside torch's and geotorch's parametrisations: the loss, and the time of a step."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import orthogonal

from benchmarks.timing import ms, parser, peer, race, row, table
from torch_normnets import constrain
from torch_normnets.constraints import Orthogonal

RATES = (3e-4, 1e-3, 3e-3)
Method = Callable[[nn.Linear, float], torch.optim.Optimizer]


def projected(layer: nn.Linear, lr: float, tangent: bool | None = None) -> torch.optim.Optimizer:
    optimizer = torch.optim.Adam(layer.parameters(), lr, fused=True)
    constrain(layer, optimizer, Orthogonal(), tangent=tangent)
    return optimizer


def parametrised(wrap: Callable[[nn.Linear], object]) -> Method:
    def method(layer: nn.Linear, lr: float) -> torch.optim.Optimizer:
        wrap(layer)
        return torch.optim.Adam(layer.parameters(), lr)

    return method


class Run:
    """Regression onto an orthogonal map plus noise, from inputs of unequal sizes."""

    def __init__(self, method: Method, shape: tuple[int, int], lr: float, device: str) -> None:
        torch.manual_seed(0)
        outputs, inputs = shape
        start = nn.init.orthogonal_(torch.empty(shape))
        # No path leads from one sign of the determinant to the other, so the truth is not too far.
        truth = Orthogonal().project(start + 0.4 * torch.randn(shape) / inputs**0.5)
        x = torch.randn(8 * inputs, inputs) * torch.logspace(-0.5, 0.5, inputs)
        y = 1.5 * x @ truth.T + 0.3 * torch.randn(len(x), outputs)
        self.x, self.y = x.to(device), y.to(device)
        self.layer = nn.Linear(inputs, outputs, bias=False, device=device)
        self.layer.weight.data.copy_(start)
        self.optimizer = method(self.layer, lr)
        if hasattr(self.layer, "parametrizations"):
            self.layer.weight = start.to(device)

    def loss(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return (self.layer(self.x[rows]) - self.y[rows]).square().mean()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss(torch.randint(len(self.x), (128,))).backward()
        self.optimizer.step()

    def trained(self, steps: int) -> float:
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        for _ in range(steps):
            self.step()
            schedule.step()
        return self.loss().item()


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    methods: dict[str, Method] = {
        "Orthogonal": projected,
        "with tangent=False": partial(projected, tangent=False),
        "torch's default": parametrised(orthogonal),
        "torch's Cayley map": parametrised(partial(orthogonal, orthogonal_map="cayley")),
    }
    if geotorch := peer("geotorch"):
        methods["geotorch"] = parametrised(geotorch.orthogonal)
    shapes, steps = ([(4, 6)], 2) if args.quick else ([(512, 512), (128, 512)], 200)
    table(
        f"The loss after {steps} steps of Adam at its best rate, and a step's time at that rate",
        *("method", "shape", "rate", "loss", "step", "over ours"),
    )
    for shape in shapes:
        best = [
            min((Run(method, shape, lr, args.device).trained(steps), lr) for lr in RATES)
            for method in methods.values()
        ]
        pairs = zip(methods.values(), best, strict=True)
        runs = [Run(method, shape, lr, args.device) for method, (_, lr) in pairs]
        times = race(*(run.step for run in runs), seconds=0.05 * steps)
        for name, (loss, lr), time in zip(methods, best, times, strict=True):
            size = " × ".join(map(str, shape))
            row(name, size, lr, f"{loss:.4f}", ms(time), f"{time / times[0]:.1f}x")


if __name__ == "__main__":
    main()

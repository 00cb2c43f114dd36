"""`Lipschitz` beside torch's `spectral_norm`: true gains, accuracy, and the cost of a step."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from benchmarks.architectures import Task, build
from benchmarks.digits import IMAGES, LABELS
from benchmarks.timing import ms, once, parser, race, row, table
from torch_normnets.callbacks import Lipschitz, Projection
from torch_normnets.constraints import SpectralBall

TRAIN, TEMPERATURE = 1300, 10
LIMITS = {
    "Lipschitz": lambda: Lipschitz(1.0),
    "SpectralBall": lambda: Projection(SpectralBall(1.0)),
}


def limited(method: str, layers: Sequence[nn.Module], lr: float) -> torch.optim.Optimizer:
    model = nn.ModuleList(map(spectral_norm, layers) if method == "spectral_norm" else layers)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    if method in LIMITS:
        LIMITS[method]().attach(model, optimizer)
    return optimizer


def mlp(method: str, width: int, device: str, seed: int = 0) -> tuple[nn.Sequential, Callable]:
    """A classifier of digits, and what takes one step on 128 of them."""
    torch.manual_seed(seed)
    layers = [nn.Linear(*sizes, device=device) for sizes in pairwise([64, *[width] * 3, 10])]
    net = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
    optimizer, generator = limited(method, layers, 1e-3), torch.Generator().manual_seed(seed)
    images, labels = IMAGES.to(device), LABELS.to(device)

    def step() -> None:
        rows = torch.randint(TRAIN, (128,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(TEMPERATURE * net(images[rows]), labels[rows]).backward()
        optimizer.step()

    return net, step


@torch.no_grad()
def matrix_gain(weight: Tensor) -> float:
    weight = weight if len(weight) < weight.shape[1] else weight.T
    return torch.linalg.eigvalsh(weight @ weight.T)[-1].sqrt().item()


def convolution_gain(layer: nn.Module, shape: Sequence[int]) -> float:
    """By ARPACK, on the layer itself."""
    x = torch.zeros(1, *shape, device=layer.weight.device, requires_grad=True)

    def there_and_back(vector: object) -> object:
        y = layer(torch.as_tensor(vector).to(x).view_as(x))
        return torch.autograd.grad(layer(x), x, y)[0].flatten().cpu().numpy()

    operator = LinearOperator((x.numel(),) * 2, there_and_back, dtype="float32")
    return eigsh(operator, 1, tol=1e-3)[0].item() ** 0.5


def gains_and_accuracy(width: int, steps: int, seeds: range, device: str) -> None:
    columns = "highest gain after any step", "highest at the end", "accuracy", "at worst"
    table(f"A limit of 1 on each layer of an MLP of width {width}", "method", *columns)
    for method in ("Lipschitz", "spectral_norm"):
        highest, last, accuracies = 0.0, 0.0, []
        for seed in seeds:
            net, step = mlp(method, width, device, seed)
            for _ in range(steps):
                net.train(), step(), net.eval()
                now = max(matrix_gain(layer.weight) for layer in net[::2])
                highest = max(highest, now)
            guesses, last = net(IMAGES[TRAIN:].to(device)).argmax(1).cpu(), max(last, now)
            accuracies.append((guesses == LABELS[TRAIN:]).float().mean().item())
        scores = (f"{x:.1%}" for x in (statistics.fmean(accuracies), min(accuracies)))
        row(method, f"{highest:.3f}", f"{last:.3f}", *scores)


def convolutions(channels: int, steps: int, device: str) -> None:
    kinds = {
        "3 × 3": (nn.Conv2d, 3, {"padding": 1}),
        "5 × 5, stride 2": (nn.Conv2d, 5, {"stride": 2, "padding": 2}),
        "3 × 3, dilation 3": (nn.Conv2d, 3, {"dilation": 3, "padding": 3}),
        "7 × 7, depthwise": (nn.Conv2d, 7, {"groups": channels, "padding": 3}),
        "4 × 4, transposed, stride 2": (nn.ConvTranspose2d, 4, {"stride": 2, "padding": 1}),
    }
    methods, shape = ("Lipschitz", "spectral_norm", "SpectralBall"), (channels, 32, 32)
    table("Gain on 32 × 32 inputs under a limit of 1, trained to stretch", "kernel", *methods)
    for name, (kind, size, options) in kinds.items():
        cells = []
        for method in methods:
            torch.manual_seed(0)
            layer = kind(channels, channels, size, bias=False, device=device, **options)
            optimizer, gains = limited(method, [layer], 1e-2), []
            for step in range(steps):
                optimizer.zero_grad()
                x = torch.randn(4, *shape, device=device).cumsum(-1)
                (-layer.train()(x).square().mean()).backward()
                optimizer.step()
                if step % 10 == 0 or step == steps - 1:
                    gains.append(convolution_gain(layer.eval(), shape))
            cells.append(f"{gains[-1]:.2f} (at most {max(gains):.2f})")
        row(name, *cells)


def step_times(widths: Sequence[int], warm_up: int, device: str) -> None:
    methods = ("no limit", "spectral_norm", "Lipschitz", "SpectralBall")
    table("One training step of that MLP", "width", *methods, "Lipschitz over spectral_norm")
    for width in widths:
        steps = [mlp(method, width, device)[1] for method in methods]
        for step in steps[:-1] * warm_up:  # until the limit binds
            step()
        times = race(*steps[:-1], seconds=0.2 * warm_up) + race(steps[-1])
        row(width, *map(ms, times), f"{times[2] / times[1]:.2f}")


def convolution_times(sizes: Sequence[int], device: str) -> None:
    methods = ("no limit", "spectral_norm", "Lipschitz")
    table("One step of a 3 × 3 convolution on 64 images of 16 × 16", "channels", *methods)
    for channels in sizes:
        x = torch.randn(64, channels, 16, 16, device=device, requires_grad=True)

        def stepper(method: str, x: Tensor = x) -> Callable[[], object]:
            layer = nn.Conv2d(x.shape[1], x.shape[1], 3, padding=1, device=device)
            optimizer = limited(method, [layer], 1e-3)
            return lambda: (optimizer.zero_grad(), (-layer(x).std()).backward(), optimizer.step())

        row(channels, *map(ms, race(*map(stepper, methods), seconds=2)))


def resnet_times(is_tiny: bool, device: str) -> None:
    """The layers start with gains of 1.5 to 3, and the steps of Adam raise them."""
    limits = {
        "no limit": None,
        "100, far away": Lipschitz(100.0),
        "10, never reached": Lipschitz(10.0),
        "twice the start, never reached": Lipschitz(2.0, relative=True),
        "1, which binds": Lipschitz(1.0),
    }
    images = torch.randn(2 if is_tiny else 32, 3, 64, 64, device=device)
    tasks = [build("ResNet", is_tiny)[0].to(device) for _ in limits]
    warm_up, steps = (0, 1) if is_tiny else (3, 20)

    def stepper(task: Task, limit: Lipschitz | None) -> Callable[[], object]:
        optimizer = task.configure_optimizers()
        if limit:
            limit.attach(task, optimizer)

        def step() -> None:
            optimizer.zero_grad()
            task.training_step(images.normal_(), 0).backward()
            optimizer.step()

        return step

    steppers = list(map(stepper, tasks, limits.values()))
    rounds = [list(map(once, steppers)) for _ in range(warm_up + steps)][warm_up:]
    means = [statistics.fmean(times) for times in zip(*rounds, strict=True)]  # some steps do more
    table("A step of ResNet-18 on 32 images of 64 × 64", "limit", "step", "over a free one")
    for name, mean in zip(limits, means, strict=True):
        row(name, ms(mean), f"{mean / means[0]:.2f}")
    layers = [layer for layer in tasks[-1].modules() if isinstance(layer, nn.Conv2d)]
    gains = [convolution_gain(x, (x.in_channels, 16, 16)) for x in layers[: 1 if is_tiny else None]]
    print(f"\nUnder the limit of 1, gains on 16 × 16 end at {min(gains):.3f} to {max(gains):.3f}.")


def inside_the_ball(shapes: Sequence[tuple[int, int]], device: str) -> None:
    table("SpectralBall on a matrix that is inside", "shape", "project", "an SVD", "share")
    for shape in shapes:
        x = torch.randn(shape, device=device)
        ball = SpectralBall(1.01 * matrix_gain(x))
        ours, svd = race(lambda x=x, b=ball: b.project(x), lambda x=x: torch.linalg.svd(x, False))
        row(" × ".join(map(str, shape)), ms(ours), ms(svd), f"{ours / svd:.2f}")


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--only", choices=["gains", "times"], help="one half of the benchmark")
    args = options.parse_args(argv)
    quick, device = args.quick, args.device
    if args.only != "times":
        gains_and_accuracy(*((8, 2, range(1)) if quick else (1024, 200, range(1, 4))), device)
        convolutions(*((1, 1) if quick else (16, 50)), device)
    if args.only != "gains":
        step_times(*(([8], 1) if quick else ([128, 1024, 2048], 40)), device)
        convolution_times([] if quick else [16, 64, 256], device)
        resnet_times(quick, device)
        inside_the_ball([(8, 8)] if quick else [(64, 64), (1024, 1024), (4096, 512)], device)


if __name__ == "__main__":
    main()

"""What the files in tests/fixtures hold. Run `python -m tests.stored_state` to add missing ones.

The files stand for users' checkpoints, so they are never written again. If the format has to
change, add a migration that makes them load.
"""

from pathlib import Path

import torch

import torch_normnets as tn
from examples.road_distances import one_way_grid
from tests.heads import DISTANCES, FEATURES, NORMS, scrambled
from tests.test_graph_models import LABELS, awkward_data
from tests.training import Regression, batches, trainer
from torch_normnets.callbacks import (
    DualAscent,
    Lipschitz,
    MaxNorm,
    NormBudget,
    ParameterNormMonitor,
)
from torch_normnets.datamodules import GraphDataModule, HullDataModule
from torch_normnets.tasks import NormRegression, fit_graph

FOLDER = Path(__file__).parent / "fixtures"
HEADS = {
    **{f"norm/{name}": make for name, make in NORMS.items()},
    **{f"distance/{name}": make for name, make in DISTANCES.items()},
    "norm/mlp": lambda: tn.baselines.MLP(FEATURES, hidden=(4,)),
}
POINTS = torch.linspace(-40, 70, 2 * 3 * FEATURES).sin().view(2, 3, FEATURES)


def outputs(name, head):
    return (head(POINTS) if name.startswith("norm/") else head.pairwise(*POINTS)).detach()


def constrained_run(lr, epochs, max_steps=-1, **resume):
    model = Regression(tn.LagrangeConstraint(max_value=0.05, lr=lr))
    budgets = [NormBudget(1.0, lr=lr), NormBudget(0.4, per="unit", params="first.*", lr=lr)]
    fitter = trainer(*budgets, DualAscent(), max_epochs=epochs, max_steps=max_steps)
    fitter.fit(model, batches(), **resume)
    multipliers = [holder.multiplier for holder in (*budgets, model.constraint)]
    return fitter, {"multipliers": multipliers, "weight": model.first.weight.detach()}


def anchored_run(epochs, **resume):
    model, monitor = Regression(), ParameterNormMonitor()
    limits = [
        MaxNorm(1.2, relative=True, params="first.*"),
        NormBudget(0.3, per="tensor", relative=True, center="initial", blocks=2),
        Lipschitz(1.1, relative=True, params="last.*"),
    ]
    fitter = trainer(*limits, monitor, max_epochs=epochs)
    fitter.fit(model, batches(), **resume)
    return fitter, {"weights": dict(model.state_dict()), "first_norms": monitor.rule.first}


def save_anchored(path):
    anchored_run(1)[0].save_checkpoint(path)
    torch.save(anchored_run(2)[1], path.with_suffix(".pt"))


class StackedExperts(torch.nn.Module):
    is_transposed = False

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 6, 6) / 4)


class Mixture(Regression):
    def __init__(self):
        super().__init__()
        self.experts = StackedExperts()

    def forward(self, x):
        return self.last((self.first(x) @ self.experts.weight.mT).tanh().mean(0))


def experts_run(epochs, **resume):
    """Format 2 pools the experts, and has a mean gradient for a budget with p = 1."""
    model = Mixture()
    limits = [
        NormBudget(0.9, relative=True, params="experts", per="tensor"),
        NormBudget(6.0, p=1, params="first"),
        Lipschitz(1.5, relative=True, params="experts"),
    ]
    fitter = trainer(*limits, max_epochs=epochs)
    fitter.fit(model, batches(), **resume)
    return fitter, model, limits


def norm_run(**options):
    task = NormRegression(scrambled(tn.DeepNorm(2, hidden=(4, 4))), polytopes=False)
    return (
        task,
        trainer(max_epochs=20, limit_val_batches=0, **options),
        HullDataModule(train_size=16),
    )


def save_heads(path):
    heads = {name: scrambled(make()) for name, make in HEADS.items()}
    torch.save(
        {name: (head.state_dict(), outputs(name, head)) for name, head in heads.items()}, path
    )


def save_constrained(lr):
    def save(path):
        fitter, saved = constrained_run(lr, 1)
        fitter.save_checkpoint(path)
        resumed = constrained_run(lr, 2, ckpt_path=path)[1]
        torch.save({"saved": saved, "resumed": resumed}, path.with_suffix(".pt"))

    return save


def save_norm_task(path):
    task, fitter, data = norm_run(max_steps=10)
    fitter.fit(task, data)
    fitter.save_checkpoint(path)
    torch.save(task(POINTS[..., :2]).detach(), path.with_suffix(".pt"))


def save_graph(path):
    model = fit_graph(GraphDataModule(one_way_grid(4), batch_size=16), 4, steps=5)
    torch.save((model.state_dict(), model(0, torch.arange(16))), path)


def save_lower_bound(path):
    model = fit_graph(awkward_data(), 8, steps=20, lower_bound=True)
    torch.save((model.state_dict(), model.distance("Köln", LABELS)), path)


if __name__ == "__main__":
    for name, save in {
        "heads.pt": save_heads,
        "fixed_rate.ckpt": save_constrained(0.05),
        "automatic.ckpt": save_constrained("auto"),
        "automatic_2.ckpt": save_constrained("auto"),
        "anchored.ckpt": save_anchored,
        "experts_2.ckpt": lambda path: experts_run(2)[0].save_checkpoint(path),
        "norm_task.ckpt": save_norm_task,
        "graph.pt": save_graph,
        "graph_lower_bound.pt": save_lower_bound,
    }.items():
        if not (FOLDER / name).exists():
            save(FOLDER / name)

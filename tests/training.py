"""A small regression problem, trained by a real Trainer or by a hand-written loop."""

import copy
import inspect
from contextlib import contextmanager

import lightning.pytorch as lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import (
    DualAscent,
    Lipschitz,
    MaxNorm,
    NormBudget,
    NormPenalty,
    Projection,
)
from torch_normnets.constraints import Sphere

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}

TOO_SHORT_TO_SETTLE = pytest.mark.filterwarnings("ignore:The constraint .* is not met")


def trainer(*callbacks, package=lightning, **options):
    return package.Trainer(callbacks=list(callbacks), **{**QUIET, **options})


def resuming(path):
    """Arguments for `fit`. Before 2.6, Lightning cannot be told to load only tensors."""
    is_known = "weights_only" in inspect.signature(lightning.Trainer.fit).parameters
    return {"ckpt_path": path, **({"weights_only": True} if is_known else {})}


@contextmanager
def toggled(module, optimizer):
    module.toggle_optimizer(optimizer)
    yield
    module.untoggle_optimizer(optimizer)


class Recorder(Logger):
    """Keeps each curve as a list of (step, value)."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.curves = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.curves.setdefault(name, []).append((step, value))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def last(self, name):
        return self.curves[name][-1][1]


def batches(count=7, size=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count * size, 5, generator=generator)
    return DataLoader(TensorDataset(x.to(dtype), (3 * x[:, :2] + 1).to(dtype)), batch_size=size)


def repeated(count, size=4):
    return DataLoader([next(iter(batches(1, size)))] * count, batch_size=None)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)


class RegressionMixin:
    """Knows nothing of the callbacks, and holds a LagrangeConstraint only if given one."""

    def __init__(self, constraint=None, optimizer=sgd):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 6), nn.Linear(6, 2)
        self.constraint, self.make_optimizer = constraint, optimizer

    def forward(self, x):
        return self.last(self.first(x).tanh())

    def parts(self, batch):
        """The loss, and the quantity that the constraint is on."""
        output = self(batch[0])
        return (output - batch[1]).square().mean(), output.square().mean()

    def training_step(self, batch, batch_idx):
        loss, quantity = self.parts(batch)
        return loss + self.constraint(quantity) if self.constraint else loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Regression(RegressionMixin, lightning.LightningModule):
    pass


class Kind:
    """One kind of callback, beside the same thing written by hand."""

    def __init__(self):
        self.multiplier = 0.0

    def constraint(self):
        return None

    def start(self, weights, steps):
        """Comes before the first batch of a fit of so many steps."""

    def term(self, weights, quantity):
        """What is added to the loss of each batch."""
        return 0.0

    def edit(self, weights, share=1.0, stepped=None):
        """Comes between the backward pass and clipping. It may return the edit's value."""

    def after(self, weights, quantities):
        """Comes after each real step."""

    def note(self, losses, done):
        """Comes before that, with the step's losses and the count of earlier steps."""

    def actual_multiplier(self, callback, model):
        return torch.tensor(0.0)


class ProjectingKind(Kind):
    def start(self, weights, steps):
        self.after(weights, [])


class MaxNormKind(ProjectingKind):
    def callback(self):
        return MaxNorm(0.6)

    def after(self, weights, quantities):
        for weight in weights:
            weight.mul_((0.6 / weight.norm(dim=1, keepdim=True)).clamp(max=1))


class SphereKind(ProjectingKind):
    def callback(self):
        return Projection(Sphere(1.0))

    def edit(self, weights, share=1.0, stepped=None):
        for weight in weights:
            unit = nn.functional.normalize(weight, dim=1)
            weight.grad -= (weight.grad * unit).sum(1, keepdim=True) * unit

    def after(self, weights, quantities):
        for weight in weights:
            weight.copy_(nn.functional.normalize(weight, dim=1))


class AnchoredKind(ProjectingKind):
    def __init__(self):
        super().__init__()
        self.first = {}

    def callback(self):
        return MaxNorm(0.4, per="tensor", relative=True, center="initial", blocks=2)

    def term(self, weights, quantity):
        for weight in weights:
            self.first.setdefault(weight, weight.detach().clone())
        return 0.0

    def after(self, weights, quantities):
        self.term(weights, None)
        for weight in weights:
            for now, first in zip(weight.chunk(2), self.first[weight].chunk(2), strict=True):
                share = (0.4 * first.norm() / (now - first).norm()).clamp(max=1)
                now.copy_(first + share * (now - first))


class LipschitzKind(ProjectingKind):
    def callback(self):
        return Lipschitz(0.9)

    def edit(self, weights, share=1.0, stepped=None):
        for weight in weights:
            if torch.linalg.matrix_norm(weight, 2) < 0.9 * 0.9:
                continue
            k = max(0.03 * weight.norm() / weight.grad.norm(), self.least_k)
            left, values, right = torch.linalg.svd(weight - k * weight.grad, full_matrices=False)
            weight.grad += left * (values - 0.995 * 0.9).relu() @ right / k

    def after(self, weights, quantities):
        for weight in weights:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
            if values[0] > 0.9:
                weight.copy_(left * values.clamp(max=0.995 * 0.9) @ right)


class PenaltyKind(Kind):
    def callback(self):
        return NormPenalty(0.2, power=1, per="unit")

    def term(self, weights, quantity):
        return 0.2 * sum(weight.norm(dim=1).sum() for weight in weights)


class BudgetKind(Kind):
    def callback(self):
        return NormBudget(1.0, lr=0.1)

    def omega(self, weights):
        return torch.cat([weight.flatten() for weight in weights]).norm()

    def term(self, weights, quantity):
        return self.multiplier * (self.omega(weights) - 1.0)

    def after(self, weights, quantities):
        self.multiplier = max(0.0, self.multiplier + 0.1 * (self.omega(weights).item() - 1.0))

    def actual_multiplier(self, callback, model):
        return callback.multiplier


class LagrangeKind(Kind):
    def callback(self):
        return DualAscent()

    def constraint(self):
        return LagrangeConstraint(max_value=0.05, lr=0.1)

    def term(self, weights, quantity):
        return self.multiplier * (quantity - 0.05)

    def after(self, weights, quantities):
        mean = sum(quantities) / len(quantities)
        self.multiplier = max(0.0, self.multiplier + 0.1 * (mean - 0.05))

    def actual_multiplier(self, callback, model):
        return model.constraint.multiplier


class HeldBudgetKind(BudgetKind):
    """The default budget. The weights start at 1.66, and are brought in."""

    def __init__(self):
        super().__init__()
        self.latest = {}

    def callback(self):
        return NormBudget(1.0)

    def start(self, weights, steps):
        self.inside_by, self.steps = None, steps

    def term(self, weights, quantity):
        return 0.0

    def edit(self, weights, share=1.0, stepped=None):
        stepped, norm = stepped or weights, self.omega(weights).item()
        self.latest |= {weight: weight.grad.clone() for weight in stepped}
        self.radius, taken = max(1, norm), 0
        if norm > 1 - 1e-6 or self.multiplier > 0:
            outward = -sum((grad * w).sum() for w, grad in self.latest.items()).item() / norm
            k = max(0.01 * norm / self.omega(self.latest.values()).item(), self.least_k)
            taken = max(0, outward - (self.radius - norm) / k)
        for weight in stepped:
            weight.grad += taken * weight / norm
        self.reading = taken * norm / self.radius / share

    def note(self, losses, done):
        self.inside_by = self.inside_by or done + self.steps // 10
        self.left = max(1, self.inside_by - done)

    def after(self, weights, quantities):
        norm, radius = self.omega(weights).item(), self.radius ** (1 - 1 / self.left)
        self.multiplier = (0.9 * self.multiplier + 0.1 * self.reading) * (norm >= 0.9 * radius)
        for weight in weights:
            weight.mul_(min(1, radius / norm))


class AutomaticKind(LagrangeKind):
    """The default rule, fed by hand with each step's mean. Other tests check the rule itself."""

    def __init__(self):
        super().__init__()
        self.twin = self.constraint()

    def constraint(self):
        return LagrangeConstraint(max_value=0.05)

    def start(self, weights, steps):
        self.steps = steps

    def note(self, losses, done):
        self.known = {"loss": sum(losses), "progress": (done, self.steps)}

    def after(self, weights, quantities):
        with torch.enable_grad():
            self.twin(torch.tensor(sum(quantities) / len(quantities), dtype=weights[0].dtype))
        self.twin.step(**self.known)
        self.multiplier = self.twin.multiplier.item()


KINDS = {
    "MaxNorm": MaxNormKind,
    "MaxNorm-anchored": AnchoredKind,
    "Projection": SphereKind,
    "Lipschitz": LipschitzKind,
    "NormPenalty": PenaltyKind,
    "NormBudget": BudgetKind,
    "NormBudget-auto": HeldBudgetKind,
    "DualAscent": LagrangeKind,
    "DualAscent-auto": AutomaticKind,
}


class Reference:
    """The hand-written loop."""

    def __init__(self, kind, optimizer=sgd, dtype=torch.float32):
        self.kind, self.model = kind, Regression().to(dtype)
        self.optimizer = optimizer(self.model.parameters())
        self.history, self.done, self.stepped = [], None, None

    def start(self, steps):
        with torch.no_grad():
            self.kind.start(self.weights(), steps)
        self.done = 0
        return self

    def weights(self):
        layers = (self.model.first, self.model.last)
        return [layer.weight for layer in layers if layer.weight.requires_grad]

    def step(self, group, accumulate=1, clip=None, autocast=None):
        quantities, losses = [], []
        is_sgd = isinstance(self.optimizer, torch.optim.SGD)
        self.kind.least_k = self.optimizer.param_groups[0]["lr"] if is_sgd else 0

        def closure():
            quantities.clear(), losses.clear()
            self.optimizer.zero_grad()
            for batch in group:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss, quantity = self.model.parts(batch)
                loss = (loss + self.kind.term(self.weights(), quantity)) / accumulate
                loss.backward()
                quantities.append(quantity.item()), losses.append(loss.item())
            with torch.no_grad():
                term = self.kind.edit(self.weights(), len(group) / accumulate, self.stepped)
            if clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            return loss + (term or 0)

        self.optimizer.step(closure)
        adapts = isinstance(self.kind, (HeldBudgetKind, AutomaticKind))
        with torch.no_grad():
            self.kind.note(losses, self.done)
            self.kind.after(self.weights(), quantities)
        if adapts and isinstance(self.optimizer, torch.optim.LBFGS):  # a new objective
            self.optimizer.state[self.model.first.weight]["t"] = 0.0
        self.history.append(copy.deepcopy(self.model.state_dict()))

    def run(self, data, epochs=1, accumulate=1, skip=(), **options):
        if self.done is None:
            self.start(epochs * -(-len(data) // accumulate))
        for _ in range(epochs):
            items = list(enumerate(data))
            for start in range(0, len(items), accumulate):
                group = [batch for i, batch in items[start : start + accumulate] if i not in skip]
                if group:
                    self.step(group, accumulate, **options)
                self.done += 1
        return self

    def check(self, model, callback, tolerance=2e-5):
        close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
        for name, expected in self.model.state_dict().items():
            torch.testing.assert_close(model.state_dict()[name], expected, **close)
        multiplier = self.kind.actual_multiplier(callback, model).cpu()
        torch.testing.assert_close(
            multiplier, torch.tensor(self.kind.multiplier, dtype=torch.float64), **close
        )

"""Two problems with known answers, solved by Adam within a set: ensemble weights, and a PCA.

Projection alone comes to rest at a wrong point of each. The default step finds the exact answer.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes, load_digits
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor, nn

from torch_normnets import constrain
from torch_normnets.constraints import ConstraintSet, Orthogonal, Simplex

METHODS = {"Adam, by default": None, "Adam, tangent=False": False}


def learned(
    shape: tuple[int, int],
    loss: Callable[[Tensor], Tensor],
    onto: ConstraintSet,
    tangent: bool | None,
    steps: int,
) -> Tensor:
    torch.manual_seed(0)
    layer = nn.Linear(shape[1], shape[0], bias=False)
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with constrain(layer, optimizer, onto, tangent=tangent):
        for _ in range(steps):
            optimizer.zero_grad()
            loss(layer.weight).backward()
            optimizer.step()
            schedule.step()
    return layer.weight.detach()


def ensemble_weights(steps: int) -> dict[str, np.ndarray]:
    """The best mixture of four regressors' held-out predictions of the course of diabetes."""
    x, y = load_diabetes(return_X_y=True)
    models = {
        "ridge": Ridge(0.1),
        "neighbours": KNeighborsRegressor(10),
        "forest": ExtraTreesRegressor(30, random_state=0),
        "stump": DecisionTreeRegressor(max_depth=1),
    }
    guesses = np.stack([cross_val_predict(model, x, y) for model in models.values()])
    guesses, y = torch.tensor(guesses / y.std()), torch.tensor(y / y.std())

    def error(weights: Tensor) -> Tensor:
        return (weights.double() @ guesses - y).square().mean()

    exact = minimize(
        lambda weights: error(torch.tensor(weights)).item(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        tol=1e-12,
    )
    found = {"exact, by scipy": exact.x}
    for name, tangent in METHODS.items():
        found[name] = learned((1, 4), error, Simplex(), tangent, steps)[0].numpy()
    print(f"{'Ensemble weights':22}", *(f"{name:>10}" for name in [*models, "error"]))
    for name, weights in found.items():
        print(f"{name:22}", *(f"{x:10.4f}" for x in [*weights, error(torch.tensor(weights))]))
    return found


def principal_components(steps: int) -> dict[str, float]:
    """The share of the digits' variance that two orthonormal directions hold."""
    covariance = torch.tensor(load_digits().data, dtype=torch.float32).T.cov()

    def share(directions: Tensor) -> Tensor:
        return (directions @ covariance @ directions.T).trace() / covariance.trace()

    found = {"exact, by eigh": share(torch.linalg.eigh(covariance).eigenvectors[:, -2:].T).item()}
    for name, tangent in METHODS.items():
        found[name] = share(
            learned((2, 64), lambda w: -share(w), Orthogonal(), tangent, steps)
        ).item()
    print(f"\n{'Two components':22} {'variance':>10}")
    for name, value in found.items():
        print(f"{name:22} {value:10.2%}")
    return found


def main(argv: Sequence[str] | None = None) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=600, help="of Adam, for each answer")
    steps = parser.parse_args(argv).steps
    return ensemble_weights(steps), principal_components(steps)


if __name__ == "__main__":
    main()

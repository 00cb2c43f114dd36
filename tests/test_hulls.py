import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from scipy.optimize import linprog
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import torch_normnets as tn
from tests.training import QUIET, Recorder, Regression, batches, resuming, trainer
from torch_normnets.callbacks import AxiomMonitor, ContourLogger
from torch_normnets.datamodules import HullDataModule
from torch_normnets.diagnostics import ContourRow, contour_figure
from torch_normnets.tasks import NormRegression, fit_norm, fit_polytope
from torch_normnets.tasks.hulls.spline import spline_tangents

DOUBLE = {"dtype": torch.float64}


@pytest.mark.parametrize("dim", [2, 4])
def test_the_true_norm_solves_the_linear_programme(dim):
    points = np.random.default_rng(0).normal(size=(30, dim)) * np.logspace(-3, 3, dim)
    data = HullDataModule(points, **DOUBLE)
    for x in data.train[0][:5]:
        # The least total weight of points that adds up to x.
        expected = linprog(np.ones(30), A_eq=points.T, b_eq=x.numpy()).fun
        assert data.true_norm(x).item() == pytest.approx(expected)


@pytest.mark.parametrize("shape", ["square", "diamond", "symmetric", "asymmetric"])
@pytest.mark.parametrize("dim", [2, 5])
def test_the_splits(shape, dim):
    state = torch.get_rng_state()
    data = HullDataModule(shape, train_size=16, test_size=50, dim=dim, seed=3)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    train, val, test = (next(iter(loader)) for loader in loaders)
    assert torch.equal(state, torch.get_rng_state())
    for x, norm in (train, val, test):
        assert_close(data.true_norm(x), norm)
    assert (len(train[0]), len(test[0])) == (16, 50)
    assert 0.85 <= train[1].min() < train[1].max() <= 1.15
    assert (val[0][:, None] != test[0]).any(-1).all()
    assert torch.allclose(data.true_norm(-test[0]), test[1]) == (shape != "asymmetric")
    again, other = (
        HullDataModule(shape, train_size=16, test_size=50, dim=dim, seed=s) for s in (3, 4)
    )
    assert torch.equal(again.train[0], train[0])
    assert not torch.equal(other.train[0], train[0])


def test_the_named_shapes():
    x = torch.tensor([3.0, -4.0])
    assert [HullDataModule(shape).true_norm(x) for shape in ("square", "diamond")] == [4, 7]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("circle", {}, "'square', 'diamond'"),
        ([[-1, -1], [0, 0], [1, 1], [2, 2]], {}, "flat hull"),
        ([[1, 0], [-1, 0], [2, 0]], {}, "flat hull"),
        ([[1, 1], [2, 1], [1, 2]], {}, "origin"),
        ([[0, 0], [1, 0], [0, 1]], {}, "origin"),
        ([[1, 0], [0, np.nan], [-1, -1]], {}, "1 non-finite"),
        ([[1, 0], [0, 1], [-1, -1]], {"dim": 3}, "dim=3"),
        ("square", {"train_size": 501}, "train_size=501.*test_size=500"),
        ("asymmetric", {"dim": 20}, "limit is 9"),
    ],
)
def test_bad_hulls(shape, options, message):
    with pytest.raises(ValueError, match=message):
        HullDataModule(shape, **options)


def relative_mse(head, x, target):
    return (head(x) / target - 1).square().mean().item()


@pytest.mark.parametrize(("shape", "size"), [("square", 128), ("diamond", 128), ("square", 16)])
def test_polytopes_are_recovered_exactly(shape, size, device):
    data = HullDataModule(shape, train_size=size, **DOUBLE)
    head = fit_norm(tn.PolyhedralNorm(2, device=device, **DOUBLE), *data.train)
    assert head.weight.device.type == device
    assert relative_mse(head.cpu(), *data.test) < 1e-15


def test_the_spline_has_the_tangents_of_an_ellipse():
    matrix = torch.tensor([[1.0, 0.3], [0.0, 0.8]], **DOUBLE)
    points, queries = torch.randn(2, 200, 2, **DOUBLE)
    points[0] = 0
    expected = torch.nn.functional.normalize(queries @ matrix.T) @ matrix
    tangents = spline_tangents(points, (points @ matrix.T).norm(dim=1), queries)
    assert_close(tangents, expected, rtol=0, atol=1e-2)


def test_few_points_of_a_circle_give_a_rounder_ball_than_their_tangents():
    def circle(count):
        angles = torch.arange(count, **DOUBLE) * 2 * torch.pi / count
        return torch.stack([angles.cos(), angles.sin()], -1), torch.ones(count, **DOUBLE)

    (x, ones), test = circle(7), circle(1000)
    head = fit_norm(tn.PolyhedralNorm(2, **DOUBLE), x, ones)
    assert relative_mse(head, *test) < relative_mse(lambda u: (u @ x.T).amax(-1), *test)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tn.PolyhedralNorm(2, definite=True),
        lambda: tn.DeepNorm(2, hidden=(16, 16)),
        lambda: tn.WideNorm(2, component_size=4, definite=True),
    ],
)
@pytest.mark.parametrize(("units", "label"), [((1, 1), 1), ((1e4, 1e-3), 1e5), ((1e3, 1e3), 1e-4)])
def test_units_do_not_matter_and_the_axioms_survive(make, units, label):
    data, units = HullDataModule("asymmetric"), torch.tensor(units)
    head = fit_norm(make(), data.train[0] * units, data.train[1] * label, steps=150)
    assert relative_mse(head, data.test[0] * units, label) < 1e-3
    assert tn.check_axioms(head).ok


def test_an_ellipsoid_is_recovered_from_many_points_in_many_dimensions():
    scales = torch.logspace(-2, 2, 24)
    matrix, x = torch.randn(24, 24) * scales, torch.randn(6000, 24) / scales
    target = (x @ matrix.T).norm(dim=1)
    head = fit_norm(tn.MahalanobisNorm(24), x[:5000], target[:5000], steps=500)
    assert relative_mse(head, x[5000:], target[5000:]) < 1e-4


def test_noise_is_averaged_out():
    data = HullDataModule("asymmetric", noise=0.02)
    assert relative_mse(fit_norm(tn.PolyhedralNorm(2), *data.train), *data.test) < 0.02**2 / 2


def test_a_fitted_head_is_refined_and_not_started_again():
    x = torch.randn(64, 3)
    head = fit_norm(tn.MahalanobisNorm(3), x, (x * torch.tensor([1, 5, 25])).norm(dim=1), steps=200)
    before, target = head.weight.detach().clone(), head(x).detach()
    assert_close(fit_norm(head, x, target, steps=3, lr=1e-6).weight, before, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("x", "target", "message"),
    [
        (torch.ones(4, 2), torch.ones(4, 1), "one target each"),
        (torch.ones(4, 3), torch.ones(4), "in_features=2, but x has 3"),
        (torch.ones(2, 2), torch.tensor([1, torch.nan]), "Row 1"),
        (torch.ones(4, 2), -torch.ones(4), "positive"),
        (torch.ones(0, 2), torch.ones(0), "needs points"),
    ],
)
def test_bad_training_data(x, target, message):
    with pytest.raises(ValueError, match=message):
        fit_norm(tn.DeepNorm(2), x, target)


@pytest.mark.parametrize("epoch", [9, 35])
def test_the_task_in_a_trainer_resumes_in_either_phase(epoch, tmp_path):
    def run(*callbacks, **resume):
        torch.manual_seed(0)
        task, data = NormRegression(tn.DeepNorm(2, hidden=(8, 8), **DOUBLE)), HullDataModule()
        options = {"max_epochs": 40, "precision": "64-true", "limit_val_batches": 0}
        fitter = trainer(*callbacks, enable_checkpointing=bool(callbacks), **options)
        fitter.fit(task, data, **resume)
        return fitter.test(task, data, verbose=False)[0]["test_mse"]

    unbroken = run(ModelCheckpoint(tmp_path, "saved", every_n_epochs=epoch + 1, save_top_k=-1))
    assert unbroken < 1e-2
    assert run(**resuming(tmp_path / "saved.ckpt")) == pytest.approx(unbroken)


def test_contours_and_axioms_reach_the_loggers(tmp_path):
    loggers = [TensorBoardLogger(tmp_path), Recorder()]
    fitter = trainer(ContourLogger(), AxiomMonitor(), max_epochs=3, logger=loggers)
    fitter.fit(NormRegression(tn.baselines.MLP(2)), HullDataModule())
    images = EventAccumulator(loggers[0].log_dir).Reload().Images("ContourLogger/head")
    assert [image.step for image in images] == [1, 2, 3]
    assert loggers[1].last("AxiomMonitor/head/homogeneous") > 0.9


@pytest.mark.parametrize(
    ("head", "logger", "message"),
    [
        (None, False, "found no Norm"),
        (tn.DeepNorm(3), False, "head has 3"),
        (tn.DeepNorm(2), CSVLogger("."), "TensorBoardLogger"),
    ],
)
def test_a_contour_logger_with_nothing_to_do_is_refused(head, logger, message):
    model = Regression()
    model.head = head
    with pytest.raises(ValueError, match=message):
        trainer(ContourLogger(), logger=logger).fit(model, batches())


def test_the_figure_draws_the_true_and_the_predicted_contours():
    row = ContourRow({"costs $5 $": lambda x: x.norm(dim=-1)}, lambda x: x.abs().sum(-1))
    figure = contour_figure(row)
    figure.savefig("figure.png")
    for contours, p in zip(figure.axes[1].collections, (1, 2), strict=True):
        for level, path in zip((0.5, 1, 1.5), contours.get_paths(), strict=True):
            assert np.linalg.norm(path.vertices, p, axis=1) == pytest.approx(level, abs=0.02)


def test_the_task_and_its_data_from_the_command_line(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = [
        "fit",
        "--model.head=torch_normnets.PolyhedralNorm",
        "--model.head.in_features=2",
        "--data.shape=[[2, 0], [0, 1], [-1, 0], [0, -1]]",
        "--trainer.max_epochs=2",
    ]
    cli = LightningCLI(NormRegression, HullDataModule, trainer_defaults=QUIET, args=arguments)
    assert cli.model(torch.tensor([4.0, 0.0])).item() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_polytope_search_alone_finds_a_hexagon(symmetric):
    angles = torch.arange(6).double() * torch.pi / 3 + 0.2
    facets = torch.stack([angles.cos(), 3 * angles.sin()])
    x, fresh = torch.randn(2, 200, 2, dtype=torch.float64)
    norm = fit_polytope(x, (x @ facets).amax(1), facets=6, symmetric=symmetric)
    assert (norm(fresh) - (fresh @ facets).amax(1)).abs().max() < 1e-9
    with pytest.raises(ValueError, match="at most 8 features"):
        fit_polytope(torch.ones(5, 9), torch.ones(5))


def test_gradients_alone_find_the_corners_of_a_square():
    data = HullDataModule("square", dtype=torch.float64)
    head = fit_norm(tn.PolyhedralNorm(2, **DOUBLE), *data.train, polytopes=False, steps=300)
    assert (head(data.test[0]) - 1).square().mean() < 1e-9
    assert not head.pooling._forward_hooks

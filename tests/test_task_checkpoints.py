"""Tasks load from a checkpoint without being handed their parts."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torch_normnets as tn
from examples.road_distances import one_way_grid
from tests.heads import scrambled
from tests.stored_state import FOLDER, HEADS, outputs
from tests.training import trainer
from torch_normnets.datamodules import GraphDataModule, HullDataModule
from torch_normnets.tasks import DistanceRegression, GraphDistance, NormRegression
from torch_normnets.tasks.blueprint import blueprint, built


def saved(task, data):
    fitter = trainer(max_steps=3, limit_val_batches=0)
    fitter.fit(task, data)
    fitter.save_checkpoint("task.ckpt")
    torch.load("task.ckpt", weights_only=True)
    return "task.ckpt"


def test_every_head_is_rebuilt_with_its_formula():
    for name, make in HEADS.items():
        head = scrambled(make())
        twin = built(blueprint(head))
        twin.load_state_dict(head.state_dict())
        assert torch.equal(outputs(name, twin), outputs(name, head)), name


def test_a_norm():
    task = NormRegression(tn.WideNorm(2, components=3, symmetric=True), lr=0.01, polytopes=False)
    loaded, x = NormRegression.load_from_checkpoint(saved(task, HullDataModule())), torch.ones(1, 2)
    assert (loaded(x), loaded.lr, loaded.polytopes) == (task(x), 0.01, False)


def test_a_distance_with_an_embedding_or_the_users_own_encoder():
    ids = torch.arange(5)
    pairs = DataLoader([(ids, ids.flip(0), torch.ones(5))] * 3, None)
    task = DistanceRegression(nn.Embedding(5, 4), tn.ConcaveDistance(tn.DeepNorm(4), pieces=2))
    loaded = DistanceRegression.load_from_checkpoint(saved(task, pairs))
    assert torch.equal(loaded(ids, ids.roll(1)), task(ids, ids.roll(1)))

    task = DistanceRegression(nn.Sequential(nn.Embedding(5, 4)), tn.IQE(4))
    with pytest.raises(TypeError, match="encoder"):
        DistanceRegression.load_from_checkpoint(saved(task, pairs))
    encoder = nn.Sequential(nn.Embedding(5, 4))
    loaded = DistanceRegression.load_from_checkpoint("task.ckpt", encoder=encoder)
    assert torch.equal(loaded(ids, ids.roll(1)), task(ids, ids.roll(1)))


def test_a_graph_model_without_its_graph():
    data, ids = GraphDataModule(one_way_grid(4), batch_size=16), torch.arange(16)
    path = saved(task := GraphDistance(data, 4), data)
    for options in ({}, {"datamodule": data, "features": 4}):
        assert torch.equal(
            GraphDistance.load_from_checkpoint(path, **options)(0, ids), task(0, ids)
        )


def test_a_checkpoint_that_names_no_head_is_handed_one_and_no_other_class_is_built():
    NormRegression.load_from_checkpoint(
        FOLDER / "norm_task.ckpt", head=tn.DeepNorm(2, hidden=(4, 4))
    )
    with pytest.raises(ValueError, match="cannot be built"):
        NormRegression({"class_path": "collections.Counter"})

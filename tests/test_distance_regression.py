"""`DistanceRegression` on users' own encoders and batches."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader

import torch_normnets as tn
from benchmarks.choice import road_costs
from tests.training import trainer
from torch_normnets.tasks import DistanceRegression

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


def test_a_fresh_embedding_learns_a_table_of_costs():
    costs = road_costs(60)
    source, target = (costs > 0).nonzero().T
    drawn = torch.randint(len(source), (300, 256))
    batches = [(source[i], target[i], costs[source[i], target[i]]) for i in drawn]
    task = DistanceRegression(nn.Embedding(60, 64), tn.IQE(64))
    trainer(max_epochs=1, limit_val_batches=0).fit(task, DataLoader(batches, None))
    assert (task(source, target) / costs[source, target] - 1).abs().mean() < 0.2


@pytest.mark.parametrize("kind", ["structured", "frozen", "small"])
def test_other_tables_keep_their_start(kind):
    start = (
        torch.randn(200, 3) @ torch.randn(3, 16) if kind == "structured" else torch.randn(200, 16)
    )
    start *= (0.1 if kind == "small" else 1) / start.std()
    encoder = nn.Embedding.from_pretrained(start.clone(), freeze=kind == "frozen")
    batch = (torch.arange(9), torch.arange(1, 10), torch.ones(9))
    task = DistanceRegression(encoder, tn.IQE(16))
    trainer(max_steps=1, limit_val_batches=0).fit(task, DataLoader([batch], None))
    assert (encoder.weight - start).abs().max() < 1e-3


class Hooks:
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["ends"]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return *batch, torch.full((5,), 40.0)

    def train_dataloader(self):
        return DataLoader([{"ends": torch.randn(2, 5, 3)}] * 2, None)


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_the_scale_is_set_from_batches_that_went_through_the_hooks(owner):
    bases = (Hooks, DistanceRegression) if owner == "module" else (DistanceRegression,)
    task = type("Task", bases, {})(nn.Linear(3, 4), tn.IQE(4))
    data = None if owner == "module" else type("Data", (Hooks, LightningDataModule), {})()
    trainer(max_epochs=1, limit_val_batches=0).fit(task, datamodule=data)
    assert task.typical_cost == 40

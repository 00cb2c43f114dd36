"""Two-process fits, each checked against one process on the joint batch. Run as a script."""

import sys

import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import distributed
from torch.distributed import fsdp
from torch.testing import assert_close
from torch.utils.data import DataLoader

from examples.road_distances import one_way_grid
from tests.training import KINDS, Recorder, Reference, Regression, batches, trainer
from torch_normnets import DeepNorm, LagrangeConstraint
from torch_normnets.callbacks import (
    DualAscent,
    MaxNorm,
    NormBudget,
    NormPenalty,
    ParameterNormMonitor,
    Projection,
)
from torch_normnets.constraints import Sphere
from torch_normnets.constraints.sharding import gathered
from torch_normnets.datamodules import GraphDataModule, HullDataModule
from torch_normnets.diagnostics import Distortion, RelativeError, TriangleViolations
from torch_normnets.tasks import GraphDistance, NormRegression


class InOrder(Regression):
    """Each rank sees half of each batch of `batches()`."""

    def train_dataloader(self):
        data = batches().dataset
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
        return DataLoader(data, batch_size=2, sampler=sampler)


class Sharded(InOrder):
    def configure_model(self):
        for part in (self.first, self.last):
            fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])


def strategy(name):
    return strategies.ModelParallelStrategy(2, 1) if name == "fsdp2" else name


def whole(model):
    plain = Regression(model.constraint)
    plain.load_state_dict({name: gathered(x) for name, x in model.state_dict().items()})
    return plain


def all_at_once(model_class, *extra, ckpt_path=None, **options):
    model = model_class(LagrangeConstraint(max_value=0.05))
    budget = NormBudget(0.4, per="unit")
    callbacks = [
        budget,
        MaxNorm(0.7, params="last.*", dim=1),
        MaxNorm(1.2, params="last.*", per="global"),
        Projection(Sphere(1.0), params="first.*", tangent=True),
        NormPenalty(0.01, p=1),
        ParameterNormMonitor(),
        DualAscent(),
    ]
    options = {"max_epochs": 2, "enable_checkpointing": bool(extra), **options}
    data = batches() if model_class is Regression else None
    fitter = trainer(*callbacks, *extra, logger=Recorder(), log_every_n_steps=3, **options)
    fitter.fit(model, data, ckpt_path=ckpt_path)
    return dict(whole(model).state_dict()), budget.multiplier


def assert_same_on_both_ranks(value):
    both = [None, None]
    distributed.all_gather_object(both, value)
    assert_close(*both, rtol=0, atol=0)


def check_callbacks(name):
    model_class = Sharded if name == "fsdp2" else InOrder
    for make in KINDS.values():
        kind = make()
        model, callback = model_class(kind.constraint()), kind.callback()
        options = {"strategy": strategy(name), "devices": 2, "accumulate_grad_batches": 3}
        trainer(callback, max_epochs=2, **options).fit(model)
        assert_same_on_both_ranks(kind.actual_multiplier(callback, model))
        Reference(kind).run(batches(), 2, accumulate=3).check(whole(model), callback)

    saver = ModelCheckpoint(name, "{epoch}", save_top_k=-1)
    unbroken = all_at_once(model_class, saver, strategy=strategy(name), devices=2)
    path = f"{name}/epoch=0.ckpt"
    resumed = all_at_once(model_class, ckpt_path=path, strategy=strategy(name), devices=2)
    assert_same_on_both_ranks(unbroken)
    assert_close(resumed, unbroken)
    return unbroken


def check_metrics_and_data():
    rank = distributed.get_rank()
    preds, target = torch.tensor([2.0, 1.0, 3.0, 8.0]), torch.tensor([1.0, 2.0, 3.0, 2.0])
    mine = slice(0, 3) if rank else slice(3, 4)
    for metric, arguments, expected in [
        (RelativeError(), (preds, target), (1 + 0.5 + 0 + 3) / 4),
        (Distortion(), (preds, target), 4 / 0.5),
        (TriangleViolations(), (target, target, preds), 1 / 4),
    ]:
        metric.update(*(x[mine] for x in arguments))
        assert metric.compute() == expected
    torch.manual_seed(rank)
    assert_same_on_both_ranks(HullDataModule("asymmetric").train)


class FirstBatch(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 0:
            sources = pl_module.all_gather(batch[0])
            assert not torch.equal(*sources)


def check_tasks():
    options = {"strategy": "ddp", "devices": 2, "max_epochs": 20, "limit_val_batches": 0}
    task, hull = NormRegression(DeepNorm(2, hidden=(8, 8))), HullDataModule()
    trainer(**options).fit(task, hull)
    assert_same_on_both_ranks(task.state_dict())
    assert (task(hull.test[0]) - 1).square().mean() < 0.02
    graph = GraphDataModule(one_way_grid(6), batch_size=32, batches_per_epoch=2)
    model = GraphDistance(graph, 8)
    trainer(FirstBatch(), use_distributed_sampler=False, **options).fit(model, graph)
    assert_same_on_both_ranks(model.state_dict())


def can_shard_on_cpus():
    """Up to torch 2.7 gloo sums the shards that it should average, with no callback at all."""
    return hasattr(strategies, "ModelParallelStrategy") and torch.__version__ >= "2.8"


CLOSE = {"rtol": 1e-4, "atol": 1e-5}

if __name__ == "__main__":
    torch.set_num_threads(1)
    expected = all_at_once(Regression)
    if sys.argv[1] == "ddp_spawn":
        # Weights and multipliers must come back to the parent.
        assert_close(all_at_once(InOrder, strategy="ddp_spawn", devices=2), expected, **CLOSE)
    else:
        for name in sys.argv[1:]:
            if name != "fsdp2" or can_shard_on_cpus():
                assert_close(check_callbacks(name), expected, **CLOSE)
        check_metrics_and_data()
        check_tasks()
        distributed.destroy_process_group()
    print("all checks passed")

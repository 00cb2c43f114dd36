"""Fits in several processes, each checked against one on the joint batch. Run as a script."""

import math
import os
import sys
from unittest import mock

import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import distributed, nn
from torch.distributed import fsdp
from torch.testing import assert_close
from torch.utils.data import DataLoader

from examples.road_distances import one_way_grid
from tests.training import KINDS, Recorder, Reference, Regression, batches, trainer
from torch_normnets import DeepNorm, LagrangeConstraint, NormDistance
from torch_normnets.callbacks import (
    DualAscent,
    Lipschitz,
    MaxNorm,
    NormBudget,
    NormPenalty,
    ParameterNormMonitor,
    Projection,
)
from torch_normnets.constraints import Sphere
from torch_normnets.constraints.weights.sharding import gathered
from torch_normnets.datamodules import GraphDataModule, HullDataModule
from torch_normnets.diagnostics import Distortion, RelativeError, TriangleViolations
from torch_normnets.norms import stored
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


def strategy(name, **options):
    return strategies.ModelParallelStrategy(2, 1, **options) if name == "fsdp2" else name


def whole(model):
    plain = Regression(model.constraint)
    plain.load_state_dict({name: gathered(x) for name, x in model.state_dict().items()})
    return plain


def all_at_once(model_class, *extra, ckpt_path=None, **options):
    model = model_class(LagrangeConstraint(max_value=0.05))
    budget = NormBudget(0.8, p=1, per="unit", params="last.*")
    callbacks = [
        budget,
        MaxNorm(0.7, params="last.*", dim=1),
        MaxNorm(1.2, params="last.*", per="global"),
        Projection(Sphere(1.0), params="first.*", tangent=True),
        NormPenalty(0.01, p=1),
        anchored := NormPenalty(0.1, per="tensor", relative=True, center="initial", blocks=2),
        ParameterNormMonitor(),
        DualAscent(),
        Callback(),  # any callback of the user's may replace weights
    ]
    options = {"max_epochs": 2, "enable_checkpointing": bool(extra), **options}
    data = batches() if model_class is Regression else None
    logger = os.environ.get("LOCAL_RANK", "0") == "0" and Recorder()
    fitter = trainer(*callbacks, *extra, logger=logger, log_every_n_steps=3, **options)
    fitter.fit(model, data, ckpt_path=ckpt_path)
    return dict(whole(model).state_dict()), budget.multiplier, anchored.state_dict()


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
    if name == "fsdp2":
        saver, one_file = (
            ModelCheckpoint("file", "{epoch}", save_top_k=-1),
            {"save_distributed_checkpoint": False},
        )
        all_at_once(model_class, saver, strategy=strategy(name, **one_file), devices=2)
        path = "file/epoch=0.ckpt"
        assert_close(
            all_at_once(model_class, ckpt_path=path, strategy=strategy(name), devices=2), unbroken
        )
    return unbroken


def check_a_resume_while_weights_come_in(name):
    def run(*saver, ckpt_path=None):
        model = (Sharded if name == "fsdp2" else InOrder)()
        options = {"strategy": strategy(name), "devices": 2, "enable_checkpointing": bool(saver)}
        fitter = trainer(NormBudget(0.3), *saver, max_steps=30, limit_train_batches=1, **options)
        fitter.fit(model, ckpt_path=ckpt_path)
        return dict(whole(model).state_dict())

    plain = run()
    assert_close(run(ModelCheckpoint(f"entry_{name}", "{step}", save_top_k=-1)), plain)
    assert_close(run(ckpt_path=f"entry_{name}/step=1.ckpt"), plain, rtol=0, atol=0)


class WithHead(Sharded):
    def __init__(self):
        super().__init__()
        self.head = NormDistance(DeepNorm(2, hidden=(4,), learn_gain=False))

    def training_step(self, batch, batch_idx):
        return self.head(self(batch[0]), batch[1]).mean()

    def configure_model(self):
        fsdp.fully_shard(self.head, mesh=self.device_mesh["data_parallel"])
        super().configure_model()


def check_a_distributed_checkpoint_from_before_the_gain():
    def run(*extra, **resume):
        options = {"strategy": strategy("fsdp2"), "devices": 2, "enable_checkpointing": bool(extra)}
        trainer(*extra, max_epochs=2, **options).fit(model := WithHead(), **resume)
        return [gathered(x.detach()) for x in model.parameters()]

    with mock.patch.object(stored, "is_asking_for_keys", return_value=True):  # only the old keys
        unbroken = run(ModelCheckpoint("old", "{epoch}", save_top_k=-1))
    assert_close(run(ckpt_path="old/epoch=0.ckpt"), unbroken)


def check_absent_and_indexed_entries():
    rank = distributed.get_rank()
    for size in (5, 10_000):
        constraint = LagrangeConstraint(max_value=0, shape=size, lr=1)
        values, rows, weights = [([1.0, 2.0], [3, 0], [1, 1]), ([5.0], [3], [3])][rank]
        constraint(torch.tensor(values), index=rows, weight=torch.tensor(weights))
        constraint.step()
        if rank:  # the other has no call at all
            constraint(torch.tensor([7.0]), index=[1])
        constraint.step()
        assert constraint.multiplier[:5].tolist() == [2, 7, 0, 4, 0]


def check_shards():
    """FSDP2 over tensor parallelism, with uneven shards, against the whole model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}

    def run(make, is_sharded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(3, 1))
        model.up, model.whole = nn.ConvTranspose1d(6, 3, 2, groups=3), nn.Linear(2, 2)
        x, callback = torch.randn(4, 5), make()
        if is_sharded:
            parallel.parallelize_module(model, mesh["tensor"], plan)
            for layer in (*model[:3], model.up):
                fsdp.fully_shard(layer, mesh=mesh["data"])
        optimizer = torch.optim.SGD(model.parameters(), 0.3, foreach=False)
        with callback.attach(model, optimizer, steps=10) as handle:
            for _ in range(4):
                optimizer.zero_grad()
                outputs = (
                    model[2](model[1](model[0](x))),
                    model.up(x.T[:, :2].repeat(2, 1)[:6]),
                    model.whole(x[:, :2]),
                )
                sum((y - 3).square().mean() for y in outputs).backward()
                with CommDebugMode() as calls:
                    optimizer.step()
            curves = handle.curves()
        return {name: gathered(x) for name, x in model.state_dict().items()}, curves, calls

    for make, collectives in [
        (lambda: MaxNorm(0.5), 1),
        (lambda: MaxNorm(0.5, dim=1), 1),
        (lambda: MaxNorm(1.0, per="tensor"), 1),
        (lambda: MaxNorm(2.0, per="global"), 1),
        (lambda: MaxNorm(0.2, p=math.inf), 0),
        (lambda: Projection(Sphere(1.0), tangent=False), 1),
        (lambda: Projection(Sphere(1.0)), 2),
        (lambda: NormBudget(2.0), 2),  # one for the gradient, and one after the step
        (lambda: NormBudget(1.0, p=1, per="unit"), None),
        (lambda: NormBudget(6.0, p=1), None),
        (lambda: MaxNorm(1.0, p=1), None),
        (lambda: MaxNorm(0.2, relative=True, center="initial"), 1),
        (lambda: MaxNorm(0.2, per="global", relative=True, center="initial"), 1),
        (lambda: MaxNorm(0.2, p=1, relative=True, center="initial"), None),
        (lambda: NormBudget(0.2, per="tensor", relative=True, center="initial"), 2),
        (lambda: MaxNorm(0.5, params=["1", "up"], per="tensor", blocks=3), 1),
        (lambda: Lipschitz(0.8, relative=True), None),
    ]:
        *sharded, calls = run(make, True)
        assert_close(sharded, list(run(make, False)[:2]), **CLOSE)
        assert collectives in (None, calls.get_total_counts())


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
    if sys.argv[1] == "shards":
        distributed.init_process_group("gloo")
        check_shards()
        distributed.destroy_process_group()
    elif sys.argv[1] == "ddp_spawn":
        expected = all_at_once(Regression)
        # Weights and multipliers must come back to the parent.
        assert_close(all_at_once(InOrder, strategy="ddp_spawn", devices=2), expected, **CLOSE)
    else:
        expected = all_at_once(Regression)
        for name in sys.argv[1:]:
            if name != "fsdp2" or can_shard_on_cpus():
                assert_close(check_callbacks(name), expected, **CLOSE)
                check_a_resume_while_weights_come_in(name)
        if can_shard_on_cpus():
            check_a_distributed_checkpoint_from_before_the_gain()
        check_absent_and_indexed_entries()
        check_metrics_and_data()
        check_tasks()
        distributed.destroy_process_group()
    print("all checks passed")

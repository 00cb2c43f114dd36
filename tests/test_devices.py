"""What a step costs on a device that is not a CPU, and what such devices cannot do."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_normnets as tn
from benchmarks.operations import CALLBACKS, Still, layers, of_callback, of_constraint
from tests.conftest import needs_gpu
from tests.training import KINDS, Reference, Regression, batches, trainer
from torch_normnets.callbacks import DualAscent, MaxNorm, NormBudget, NormPenalty, Projection
from torch_normnets.constraints import Orthogonal, SpectralBall, Sphere
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.precision import widened
from torch_normnets.constraints.weights.sharding import gathered
from torch_normnets.tasks import DistanceRegression, fit_norm

N = 150
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs a Mac's GPU")
off_the_cpu = pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=needs_gpu)])


@off_the_cpu
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("MaxNorm", 2 * N + 20),
        ("MaxNorm, per tensor", N + 20),
        ("Sphere, tangent=False", 3 * N + 20),
        ("Sphere", 9 * N + 60),
        ("MaxNorm, global", 20),
        ("Box", 20),
        ("NormPenalty", 20),
        ("NormBudget", 80),
        ("NormBudget, lr=0.1", 80),
    ],
)
def test_operations_in_a_step(name, most, where):
    assert 0 < of_callback(CALLBACKS[name](), layers(N, where)).count <= most


@off_the_cpu
@pytest.mark.parametrize("limit", [{"max_value": [1, 2]}, {"min_value": 1}, {"equals": 1}])
def test_operations_of_a_constraint(limit, where):
    assert of_constraint(tn.LagrangeConstraint(**limit), where) <= 40


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("name", [name for name in CALLBACKS if "p = 1" not in name])
def test_half_precision_makes_no_full_size_temporary(name, where):
    layer = nn.Linear(512 if where == "cpu" else 4096, 4096, device=where, dtype=torch.bfloat16)
    layer.weight.data.mul_(4)
    assert of_callback(CALLBACKS[name](), layer).largest <= layer.weight.numel() / 4


@needs_gpu
@pytest.mark.parametrize("name", [name for name in CALLBACKS if "p = 1" not in name])
def test_half_precision_takes_little_gpu_memory(name):
    layer = nn.Embedding(2**16, 1024, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    held, size = torch.cuda.memory_allocated(), 2 * layer.weight.numel()
    of_callback(CALLBACKS[name](), layer)
    assert torch.cuda.max_memory_allocated() - held < 1.5 * size  # the gradient is one of these


@contextmanager
def no_waiting(where):
    """Meta tensors hold no values, so for them whatever would wait for a GPU raises anyway."""
    if where == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if where == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@off_the_cpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: [MaxNorm(1.0), MaxNorm(1.0, p=1), NormBudget(1.0), NormPenalty(0.1, power=1)],
        lambda: [Projection(Sphere(1.0), tangent=True), NormBudget(1.0, lr=0.1)],
        lambda: [NormBudget(0.5, p=1, per="unit")],
    ],
)
def test_no_step_asks_the_device_for_a_value(make, where):
    model = Regression(tn.LagrangeConstraint(max_value=1.0)).to(where)
    model.each = tn.LagrangeConstraint(max_value=1.0, shape=10_000)
    optimizer, rows = model.configure_optimizers(), torch.arange(4, device=where)
    for callback in (*make(), DualAscent()):
        callback.attach(model, optimizer)
    for number, batch in enumerate([[x.to(where) for x in batch] for batch in batches(20)]):
        with no_waiting(where) if number else nullcontext():  # the first step moves state there
            each = model.each(model(batch[0])[:, 0], index=rows, weight=rows)
            (model.training_step(batch, 0) + each).backward()
            optimizer.step()
    assert model.constraint.violation.device.type == where


def test_a_tensor_moves_before_it_widens():
    class Copies(TorchDispatchMode):
        seen = ()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                changes = {"device": args[0].device, "dtype": args[0].dtype}
                self.seen += ([key for key, old in changes.items() if kwargs.get(key, old) != old],)
                return torch.empty_like(args[0], **kwargs)
            return func(*args, **(kwargs or {}))

    with Copies() as copies:
        widened(torch.ones(2, device="meta"), torch.device("cpu"))
    assert copies.seen == (["device"], ["dtype"])


@needs_mps
@pytest.mark.parametrize("name", KINDS)
def test_a_fit_on_a_mac(name):
    kind = KINDS[name]()
    model, callback = Regression(kind.constraint()), kind.callback()
    trainer(callback, max_epochs=2, accelerator="mps").fit(model, batches())
    Reference(kind).run(batches(), 2).check(model, callback, 1e-3)


@pytest.mark.parametrize("onto", [SpectralBall(1.0), Orthogonal()], ids=repr)
def test_matrix_sets_are_exact_when_matrix_products_are_not(onto, device):
    x = torch.randn(200, 300, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        projected = onto.project(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (torch.linalg.svdvals(projected.cpu().double()) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("lr", [0.1, "auto"])
def test_compiled_calls_keep_no_output_and_rebind_no_state(lr, device):
    def run(wrap):
        model = Regression(tn.LagrangeConstraint(max_value=0.05, lr=lr)).to(device)
        optimizer, step = model.configure_optimizers(), wrap(model.training_step)
        address = model.constraint.dual.table.data_ptr()
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for number, batch in enumerate(batches(24), 1):
            torch.compiler.cudagraph_mark_step_begin()
            loss = step([x.to(device) for x in batch], 0)
            (loss / 3).backward()
            if number % 3 == 0:
                optimizer.step(), optimizer.zero_grad(set_to_none=False)
                model.constraint.step(loss.detach().clone())
        assert model.constraint.dual.table.data_ptr() == address
        return model.constraint.multiplier

    torch.compiler.reset()
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = run(lambda step: torch.compile(step, fullgraph=True, **options))
    assert_close(compiled, run(lambda step: step), rtol=1e-4, atol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_fit_norm_keeps_its_line_search_under_a_scaler(device):
    x = torch.randn(200, 2, device=device)
    scaled = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))

    def error(**options):
        torch.manual_seed(0)
        head = fit_norm(
            tn.MahalanobisNorm(2).to(device), x, (x * x.new_tensor([1, 3])).norm(dim=1), **options
        )
        return (head(x) - (x * x.new_tensor([1, 3])).norm(dim=1)).square().mean()

    assert error(plugins=scaled) < max(1e-10, 2 * error())


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_distance_regression_with_clipping_under_mixed_precision(precision, device):
    x = torch.randn(64, 4)
    data = torch.utils.data.DataLoader([(x, x.flip(0), (x - x.flip(0)).norm(dim=1))] * 60, None)
    task = DistanceRegression(nn.Linear(4, 8), tn.IQE(8))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"accelerator": device, "devices": 1, "precision": precision}
        fitter = trainer(max_epochs=1, gradient_clip_val=1.0, limit_val_batches=0, **options)
    fitter.fit(task, data)
    assert (task(x, x.flip(0)) / (x - x.flip(0)).norm(dim=1) - 1).abs().mean() < 0.3


@needs_gpu
@pytest.mark.parametrize(
    "make", [lambda: MaxNorm(0.3), lambda: MaxNorm(0.5, p=1), lambda: NormBudget(1.0, p=1)]
)
def test_shards_that_are_offloaded_from_the_device_of_their_group(make):
    from torch.distributed import fsdp

    def run(is_sharded):
        model = Regression()
        for layer in (model.first, model.last) if is_sharded else ():
            fsdp.fully_shard(layer, offload_policy=fsdp.CPUOffloadPolicy())
        optimizer = model.configure_optimizers()
        with make().attach(model, optimizer, steps=7) as handle:
            for batch in batches():
                optimizer.zero_grad()
                model.parts([x.cuda() if is_sharded else x for x in batch])[0].backward()
                optimizer.step()
            handle.state_dict()
            return gathered(model.first.weight).cpu(), handle.curves()

    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("per", ["tensor", "global"])
@pytest.mark.parametrize(
    "make",
    [
        partial(MaxNorm, 0.5),
        partial(Projection, Sphere(1.0), tangent=True),
        partial(NormPenalty, 0.1, p=1, power=2),
        partial(NormBudget, 0.8),
        partial(NormBudget, 2.0, p=1),
    ],
)
def test_the_calls_that_a_gpu_takes_give_the_same_on_a_cpu(make, per, monkeypatch):
    def run():
        model = Regression(optimizer=partial(torch.optim.AdamW, lr=0.05))
        trainer(make(per=per), max_epochs=2).fit(model, batches())
        return model.state_dict()

    expected = run()
    monkeypatch.setattr(Groups, "_uses_foreach", property(lambda _: True, lambda *_: None), False)
    assert_close(run(), expected, rtol=1e-4, atol=1e-4)  # Adam magnifies rounding near an L1 zero


@pytest.mark.parametrize("name", ["NormBudget", "NormBudget-auto", "DualAscent", "DualAscent-auto"])
def test_an_overflow_that_only_the_device_knows_of_moves_no_multiplier(name):
    class OnDevice(torch.Tensor):
        is_cpu = False

        def squeeze(self):
            return self.as_subclass(torch.Tensor).squeeze()

    kind = KINDS[name]()
    model, callback = Regression(kind.constraint()), kind.callback()
    optimizer, seen = Still(model.parameters()), []
    callback.attach(model, optimizer, steps=1)
    for number, batch in enumerate(batches(5)):
        optimizer.zero_grad()
        (model.training_step(batch, 0) * (torch.inf if number == 3 else 1)).backward()
        optimizer.found_inf = torch.tensor([float(number == 3)]).as_subclass(OnDevice)
        optimizer.step()
        seen.append(kind.actual_multiplier(callback, model).item())
    assert 0 < seen[2] == seen[3] != seen[4]

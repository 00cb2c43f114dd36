"""Graphs that were traced or exported at one size are right at others."""

import pytest
import torch
from torch.testing import assert_close

import torch_normnets as tn
from tests.heads import DISTANCES, FEATURES, scrambled

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Served(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x, y):
        return self.head(x, x.flip(0)), self.head.pairwise(x, y), *self.head.topk(x, y, k=3)


def points(rows, columns):
    return torch.randn(rows, FEATURES), torch.randn(columns, FEATURES)


@pytest.mark.parametrize("name", ["iqe-both", "pqe", "mrn-networks", "concave-wide-both"])
@torch.no_grad()
def test_a_trace_runs_at_other_sizes(name):
    model, larger = Served(scrambled(DISTANCES[name]())), points(40, 5000)
    traced = torch.jit.trace(model, points(30, 3000), check_trace=False)
    assert_close(traced(*larger)[:3], model(*larger)[:3], rtol=1e-4, atol=1e-4)


def test_a_trace_of_gigabytes_is_refused():
    with pytest.raises(RuntimeError, match="Trace on fewer points"):
        torch.jit.trace(Served(tn.NormDistance(tn.WideNorm(FEATURES))), points(300, 3000))


@pytest.mark.parametrize("name", ["iqe", "wide-symmetric"])
def test_onnxruntime_gives_the_same_costs(name):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, (x, y) = Served(scrambled(DISTANCES[name]())).eval(), points(6, 40)
    sizes = ({0: torch.export.Dim("rows")}, {0: torch.export.Dim("columns", min=4)})
    torch.onnx.export(
        model, points(5, 9), "head.onnx", dynamic_shapes=sizes, dynamo=True, verbose=False
    )
    found = runtime.InferenceSession("head.onnx").run(None, {"x": x.numpy(), "y": y.numpy()})
    assert_close([torch.from_numpy(part) for part in found], model(x, y), rtol=1e-4, atol=1e-4)

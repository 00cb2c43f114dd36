import pytest
import torch

import torch_normnets as tn


class BiasedWideNorm(tn.WideNorm):
    def embed(self, x):
        return super().embed(x) + 0.1


@pytest.mark.parametrize(
    ("make", "axiom"),
    [
        (lambda: tn.baselines.MLP(4), "identity"),
        (lambda: tn.baselines.MLP(4), "homogeneous"),
        (lambda: BiasedWideNorm(4), "identity"),
        (lambda: lambda x, y: (x - y).square().sum(-1), "triangle"),
        (lambda: lambda x, y: (x - y).norm(dim=-1) ** 1.05, "triangle"),
        (lambda: lambda x: x.abs().sqrt().sum(-1).square(), "triangle"),
        (lambda: lambda x: x.sum(-1), "non_negative"),
        (lambda: lambda x: x.norm(dim=-1) * torch.nan, "triangle"),
    ],
)
def test_impostors_are_caught(make, axiom):
    report = tn.check_axioms(make(), in_features=4)
    assert not report.ok
    assert report.results[axiom].rate > 0
    assert f"counterexample: {report.results[axiom].counterexample}" in str(report)


def test_the_counterexample_is_real():
    def squared(x, y):
        return (x - y).square().sum(-1)

    x, y, z = tn.check_axioms(squared, 64).results["triangle"].counterexample.inputs.values()
    assert squared(x, z) > squared(x, y) + squared(y, z)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.abs().sum(-1),
        lambda x: x.relu().amax(-1),
        lambda x, y: (x - y).norm(dim=-1).sqrt(),
        torch.nn.PairwiseDistance(eps=0),
    ],
)
def test_true_norms_and_distances_pass(fn):
    assert tn.check_axioms(fn, in_features=5).ok


def test_a_false_claim_of_symmetry_fails():
    norm = tn.DeepNorm(3)
    assert tn.check_axioms(norm).results["symmetric"].rate > 0.9
    norm.axioms |= {"symmetric"}
    assert not tn.check_axioms(norm).ok


def test_the_module_and_the_random_state_are_left_alone():
    norm = tn.DeepNorm(3)
    state = torch.get_rng_state()
    tn.check_axioms(norm)
    assert norm.training
    assert norm.weight.dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_inferred_is_asked_for():
    with pytest.raises(ValueError, match="in_features"):
        tn.check_axioms(lambda x: x.sum(-1))
    with pytest.raises(ValueError, match="kind="):
        tn.check_axioms(lambda *points: points[0].sum(-1), 2)
    with pytest.raises(ValueError, match="one value for each row"):
        tn.check_axioms(lambda x: x.norm(), 2)

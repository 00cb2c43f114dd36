"""The callbacks on other people's models, with each unit found through autograd."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from benchmarks.architectures import build
from tests.training import trainer
from torch_normnets import constrain
from torch_normnets.callbacks import MaxNorm, NormBudget
from torch_normnets.constraints import Orthogonal, Sphere


def first_unit(layer, name):
    """Which entries of a weight feed the layer's first output."""
    weight = getattr(layer, name)
    if isinstance(layer, (nn.LSTM, nn.Embedding)):  # torch documents these as one row for each
        return (torch.arange(len(weight)) == 0)[:, None].expand_as(weight)
    if isinstance(layer, nn.Conv2d):
        output = layer(torch.ones(1, layer.in_channels, 16, 16))[0, 0].sum()
    else:
        output = layer(torch.ones(1, getattr(layer, "nx", None) or layer.in_features))[0, 0]
    return torch.autograd.grad(output, weight)[0] != 0


@pytest.mark.parametrize("name", ["GPT-2", "ResNet", "LSTM"])
def test_every_matrix_is_limited_along_the_right_axis_and_counted_once(name):
    task, batch = build(name, tiny=True)
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0)
    budget = NormBudget(1e3, per="tensor")
    trainer(MaxNorm(1e-3), budget, max_epochs=1).fit(task, iter([batch]))
    for layer in task.modules():
        for attribute, weight in layer.named_parameters(recurse=False):
            if weight.ndim > 1:
                unit = weight[first_unit(layer, attribute)]
                assert unit.norm().item() == pytest.approx(1e-3, rel=1e-4)
                assert_close(weight.norm(), 1e-3 * torch.tensor(weight.numel() / len(unit)).sqrt())
            elif attribute == "weight":  # a normalisation layer
                assert weight.min() > 0.9
    assert len(budget.multiplier) == sum(weight.ndim > 1 for weight in task.parameters())


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


@pytest.mark.filterwarnings("error:.*leaves out")
@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are separate layers")
def test_each_row_of_each_expert_is_a_unit():
    model = mixtral()
    constrain(model, torch.optim.SGD(model.parameters()), Sphere(2.0))
    matrices = [x for x in model.parameters() if x.ndim > 1]
    assert sum(x.ndim == 3 for x in matrices) == 2
    for x in matrices:  # transformers applies each expert with F.linear, so a unit is a last axis
        assert_close(x.norm(dim=-1), torch.full(x.shape[:-1], 2.0))


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are separate layers")
def test_each_expert_is_a_matrix():
    model = mixtral()
    constrain(model, torch.optim.SGD(model.parameters()), Orthogonal(), params="*.experts.*")
    experts = model.model.layers[0].mlp.experts
    assert_close(torch.linalg.svdvals(experts.gate_up_proj), torch.ones(3, 8))


@pytest.mark.filterwarnings("error:.*leaves out")
def test_lora_on_embeddings_and_linear_layers():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])
    model = peft.get_peft_model(mixtral(), config)
    frozen = {name: x.clone() for name, x in model.named_parameters() if not x.requires_grad}
    constrain(model, torch.optim.SGD(model.parameters()), Sphere(2.0))
    for name, x in model.named_parameters():
        if name in frozen:
            assert torch.equal(x, frozen[name])
        else:  # A's columns are the tokens' embeddings
            assert_close(
                x.norm(dim=int("embedding_A" not in name)).aminmax()[:], (torch.tensor(2.0),) * 2
            )


def test_a_trainable_matrix_that_is_left_out_is_named():
    model = nn.Sequential(nn.Linear(2, 2))
    model.table, model.token = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(1, 1, 2))
    with pytest.warns(UserWarning, match="constrain leaves out table, as"):
        constrain(model, torch.optim.SGD(model.parameters()), Sphere(1.0))

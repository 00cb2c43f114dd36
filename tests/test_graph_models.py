"""A fitted model on its own: queries, stored state and the lower bound."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch.testing import assert_close

from examples import a_star
from examples.road_distances import one_way_grid
from tests.test_graphs import awkward_graph
from tests.training import resuming, trainer
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks import GraphDistance, fit_graph
from torch_normnets.tasks.graphs import node_distance

pytestmark = pytest.mark.filterwarnings("ignore:.*nodes lie outside")

FIXTURES = Path(__file__).parent / "fixtures"
LABELS = ["Köln", "007", *range(2, 60)]
NODES = torch.arange(60)


def awkward_data():
    return GraphDataModule(awkward_graph()[0], labels=LABELS, batch_size=64, batches_per_epoch=10)


@pytest.fixture(scope="module")
def model():
    return GraphDistance.from_state_dict(fit_graph(awkward_data(), 8, steps=20).state_dict())


def by_formula(state):
    features = state["encoder.weight"]
    table = state["scale"] * (features[None] - features[:, None]).amax(-1).relu()
    return table.where(awkward_graph()[1].isfinite(), torch.inf)


@pytest.mark.parametrize("block", [2**18, 100])
def test_every_query_gives_the_formula(model, block, monkeypatch):
    monkeypatch.setattr(node_distance, "_CPU_BLOCK", block)
    table = by_formula(model.state_dict())
    assert torch.equal(model(NODES[:, None], NODES), table)
    assert torch.equal(model.pairwise(NODES[5:], range(60)), table[5:])
    assert torch.equal(model.distance(LABELS, LABELS[::-1]), table.fliplr().diagonal())
    assert torch.equal(model.distance(np.int64(7), np.arange(2, 60)), table[7, 2:])
    assert [model.distance("Ko\u0308ln", label) for label in LABELS] == table[0].tolist()
    for direction, costs in {"from": table[:9, 20:], "to": table[20:, :9].T}.items():
        values, indices = model.topk(NODES[:9], NODES[20:], 4, direction=direction)
        assert torch.equal(values, costs.sort().values[:, :4])
        assert torch.equal(costs.gather(1, indices), values)
    assert model.distance([], []).shape == (0,)
    assert model.pairwise([], NODES).shape == (0, 60)
    assert model.pairwise(NODES, []).shape == (60, 0)


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        (lambda model: model.distance("Bonn", 3), KeyError, "no node 'Bonn'"),
        (lambda model: model.distance([2, 3], [2, 3, 4]), ValueError, "use pairwise"),
        (lambda model: model.pairwise(["Köln"]), TypeError, "node_index"),
        (lambda model: model.pairwise(3, 4), ValueError, "single one"),
        (lambda model: model.topk([1], [2, 3], 3), ValueError, "only 2 targets"),
        (lambda model: model.pairwise(NODES.repeat(5000)), ValueError, "over the limit"),
        (lambda model: model.report(GraphDataModule(one_way_grid(3))), ValueError, "9 nodes"),
        (lambda model: model.from_state_dict({"state_dict": {}}), ValueError, "Of a checkpoint"),
    ],
)
def test_bad_queries_name_the_cause(model, query, error, message):
    with pytest.raises(error, match=message):
        query(model)


def test_a_saved_model_keeps_its_labels_and_is_ready_for_inference(model):
    torch.save(model.state_dict(), "model.pt")
    loaded = GraphDistance.from_state_dict(torch.load("model.pt", weights_only=True))
    assert loaded.labels == list(map(str, LABELS))
    assert not loaded.training
    assert not loaded(0, 1).requires_grad
    for copy in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(copy.distance("007", LABELS), model(1, NODES))


def test_a_loaded_model_trains_on_and_a_run_resumes(model):
    loaded, data = GraphDistance.from_state_dict(model.state_dict()), awkward_data()
    first = trainer(max_epochs=1)
    first.fit(loaded, data)
    assert not torch.equal(loaded.encoder.weight, model.encoder.weight)
    first.save_checkpoint("run.ckpt")
    resumed = trainer(max_epochs=2)
    resumed.fit(GraphDistance(data, 8), data, **resuming("run.ckpt"))
    assert resumed.global_step == 20


def test_stored_states_load_whole():
    old, expected = torch.load(FIXTURES / "graph.pt", weights_only=True)
    data = GraphDataModule(one_way_grid(4), labels=list("abcdefghijklmnop"))
    built = GraphDistance(data, 4)
    built.load_state_dict(old)
    for model in (built, GraphDistance.from_state_dict(old, labels=data.labels)):
        assert torch.equal(model.distance("a", data.labels), expected)
        assert_close({name: model.state_dict()[name] for name in old}, dict(old), rtol=0, atol=0)
    state, expected = torch.load(FIXTURES / "graph_lower_bound.pt", weights_only=True)
    model = GraphDistance.from_state_dict(state)
    assert model.is_lower_bound
    assert torch.equal(model.distance("Köln", LABELS), expected)


def assert_bounds(model, adjacency):
    """Admissible and consistent, with no tolerance."""
    edges = GraphDataModule(adjacency).graph.forward
    true, found = csgraph.dijkstra(edges), model.pairwise(range(edges.shape[0])).double().numpy()
    assert (found <= true).all()
    assert (np.isinf(found) == np.isinf(true)).all()
    edges = edges.tocoo()
    assert (found[edges.row] <= edges.data[:, None] + found[edges.col]).all()
    return found[np.isfinite(true)].sum() / true[np.isfinite(true)].sum()


@pytest.mark.parametrize("features", [12, 64])
@pytest.mark.parametrize(("unit", "spread"), [(1e-7, 0), (1 / 3, 1), (1e9, 5)])
def test_a_lower_bound_is_never_above_the_true_cost(features, unit, spread, device):
    adjacency = awkward_graph()[0]
    adjacency.data *= unit * np.random.default_rng(0).lognormal(0, spread, adjacency.nnz)
    data = GraphDataModule(adjacency, batch_size=128)
    model = fit_graph(data, features, lower_bound=True, steps=30, device=device).cpu()
    assert assert_bounds(GraphDistance.from_state_dict(model.state_dict()), adjacency) > 0.85


def test_any_model_becomes_a_bound_for_changed_roads_and_stays_one():
    old = GraphDistance.from_state_dict(torch.load(FIXTURES / "graph.pt", weights_only=True)[0])
    roads = one_way_grid(4)
    roads = sparse.coo_array((roads.data[3:] * 0.7, (roads.row[3:], roads.col[3:])), (16, 16))
    bound = old.as_lower_bound(GraphDataModule(roads))
    assert assert_bounds(bound, roads) > 0.5
    with pytest.raises(TypeError, match="break their lower bound"):
        bound.half()
    assert assert_bounds(bound.double(), roads) > 0.5
    trainer(max_steps=2).fit(bound, GraphDataModule(roads, batch_size=8))
    assert not bound.is_lower_bound


def test_the_a_star_example_visits_fewer_nodes_with_the_learned_bound():
    options = ["--side", "14", "--features", "8", "--steps", "200", "--trips", "60"]
    dijkstra, landmarks, learned = a_star.main(options).values()
    assert learned < landmarks < dijkstra / 2
    one_edge = sparse.csr_array([[0, 1], [0, 0]])
    assert a_star.a_star(one_edge, 1, 0, [0, 0]) == (math.inf, 1)

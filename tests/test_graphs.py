import math

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import nn
from torch.testing import assert_close

import torch_normnets as tn
from examples.road_distances import one_way_grid
from tests.training import trainer
from torch_normnets.datamodules import GraphDataModule, pairs
from torch_normnets.tasks import DistanceRegression, GraphDistance, fit_graph
from torch_normnets.tasks.graphs import reachability

pytestmark = pytest.mark.filterwarnings("ignore:.*nodes lie outside")


def awkward_graph(size=60):
    """With parallel edges, zero costs, self-loops and unreachable pairs; and all its true costs."""
    rng = np.random.default_rng(0)
    ends, costs = rng.integers(size, size=(2, 110)), rng.integers(0, 9, 110).astype(float)
    ends = np.hstack([ends, ends[:, :20], [[3], [3]]])
    costs = np.hstack([costs, rng.integers(0, 9, 21)])
    table = np.where(np.eye(size), 0, np.inf)
    for a, b, cost in zip(*ends, costs, strict=True):
        table[a, b] = min(table[a, b], cost)
    for via in range(size):
        table = np.minimum(table, table[:, [via]] + table[[via]])
    return sparse.coo_array((costs, tuple(ends)), shape=(size, size)), torch.tensor(table).float()


def listed(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.mark.parametrize("large", [False, True])
def test_labels_are_exact_and_splits_are_disjoint(large, monkeypatch):
    if large:
        monkeypatch.setattr(pairs, "_NODE_VISITS", 0)
        monkeypatch.setattr(pairs, "_LEAST_ROOTS", 40)
    adjacency, truth = awkward_graph()
    data = GraphDataModule(adjacency, batches_per_epoch=5)
    seen = []
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        source, target, cost = listed(loader)
        assert torch.equal(cost, truth[source, target])
        assert cost.isfinite().all()
        seen.append(set(map(frozenset, zip(source.tolist(), target.tolist(), strict=True))))
    assert len(set.union(*seen)) == sum(map(len, seen))
    assert [data.distance(4, b) for b in range(60)] == truth[4].tolist()


def test_the_user_hears_how_many_nodes_are_stranded():
    adjacency, truth = awkward_graph()
    largest = (truth + truth.T).isfinite().sum(1).max()
    with pytest.warns(UserWarning, match=f"{60 - largest} of 60 nodes"):
        GraphDataModule(adjacency)


def test_a_fitted_model_knows_what_is_unreachable_and_can_be_rebuilt(tmp_path, device):
    (adjacency, truth), nodes = awkward_graph(), torch.arange(60)
    model = fit_graph(GraphDataModule(adjacency, batch_size=256), 16, steps=100, device=device)
    table = model(nodes[:, None], nodes).cpu()
    assert torch.equal(table.isinf(), truth.isinf())
    assert (table - truth)[truth.isfinite()].abs().mean() < 0.1 * truth[truth.isfinite()].mean()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    rebuilt = GraphDistance.from_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert torch.equal(rebuilt.to(device)(nodes[:, None], nodes).cpu(), table)
    with pytest.raises(IndexError, match="0 to 59"):
        model(-1, 0)


def test_a_graph_with_no_more_nodes_than_features_is_exact():
    (adjacency, truth), nodes = awkward_graph(), torch.arange(60)
    assert_close(fit_graph(GraphDataModule(adjacency))(nodes[:, None], nodes), truth)
    one_edge = fit_graph(GraphDataModule(sparse.coo_array([[0, 5], [0, 0]])))
    assert one_edge([0, 1], [1, 0]).tolist() == [5, math.inf]


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_training_beats_its_start_at_every_range_in_any_unit(unit):
    data = GraphDataModule(one_way_grid(16) * unit, batch_size=1024)
    before, after = (
        figures(model, data) for model in (GraphDistance(data, 16), fit_graph(data, 16, steps=400))
    )
    assert (after[:3] < np.minimum([0.8, 1, 0.8] * before[:3], 0.06)).all()
    assert after[3] > before[3] + 0.05


def figures(model, data):
    """The figures of a report, over the whole table and by plain loops."""
    true, found = (
        csgraph.dijkstra(data.graph.forward),
        model.pairwise(range(data.num_nodes)).numpy(),
    )
    rows = []
    for source in range(data.num_nodes):
        order, guess = (np.argsort(t[source], kind="stable") for t in (true, found))
        errors = np.abs(found[source, order[1:]] / true[source, order[1:]] - 1)
        hits = set(order[1:11]) & set(guess[guess != source][:10])
        rows.append([errors.mean(), errors[:10].mean(), errors[10:100].mean(), len(hits) / 10])
    return np.array(rows).mean(0)


def test_the_report_and_the_logs_give_every_range():
    data = GraphDataModule(one_way_grid(12), batch_size=256, batches_per_epoch=20)
    model, fitter = GraphDistance(data, 6), trainer(max_epochs=1)
    fitter.fit(model, data)
    logged = [
        fitter.callback_metrics[f"val_{name}"].item()
        for name in ("relative_error", "nearest_10_error", "next_90_error", "recall_10")
    ]
    assert logged == pytest.approx(model.report(data, "val"), rel=1e-5)
    halves = np.mean([model.report(data, split) for split in ("val", "test")], 0)
    assert halves[1:] == pytest.approx(figures(model, data)[1:], rel=2e-3)


def test_short_trips_are_trained_on_exactly_and_held_out_ones_are_not():
    adjacency = one_way_grid(20)
    data = GraphDataModule(adjacency, near_share=1, batches_per_epoch=2)
    source, target, cost = listed(data.train_dataloader())
    true = torch.tensor(csgraph.dijkstra(adjacency)).float()
    assert_close(cost, true[source, target])
    assert (pairs.split_of(source.numpy(), target.numpy(), 0) == pairs.TRAIN).all()
    assert 0.3 < (true.argsort().argsort()[source, target] <= 10).float().mean() < 0.7


def test_a_run_that_goes_wrong_returns_the_start():
    data = GraphDataModule(one_way_grid(8), batch_size=64)
    model = fit_graph(data, 8, steps=8, lr=1e3)
    assert torch.equal(model.encoder.weight, GraphDistance(data, 8).encoder.weight)


def test_building_a_model_leaves_the_test_set_alone():
    data = GraphDataModule(one_way_grid(8))
    before = listed(data.test_dataloader())
    GraphDistance(data, 8)
    assert_close(listed(data.test_dataloader()), before)


def ring(size, first=0):
    return [(first + i, first + (i + 1) % size, 1) for i in range(size)]


def from_rows(rows):
    return GraphDataModule.from_edges(*zip(*rows, strict=True), batch_size=128)


@pytest.mark.parametrize("lower_bound", [False, True])
@pytest.mark.parametrize("features", [8, 64])
@pytest.mark.parametrize(
    "closed", [[(0, 5, 1e9)], [(0, 10, 1e9), (10, 0, 1e9)], [(0, 10, 1e9), *ring(10, 10)]]
)
def test_a_closed_road_does_not_blur_the_others(closed, features, lower_bound):
    data = from_rows(ring(10) + closed)
    model = fit_graph(data, features, steps=8, lower_bound=lower_bound)
    model = GraphDistance.from_state_dict(model.state_dict())
    found = model.distance(0, range(1, 10)).tolist()
    assert found == pytest.approx(range(1, 10), rel=1e-4)


def test_costs_that_no_number_can_hold_together_are_refused():
    with pytest.raises(ValueError, match="Leave out closed roads"):
        fit_graph(from_rows([*ring(10), (0, 10, 1e30)]))


@pytest.mark.parametrize("large", [[], ring(80, 1000)])
def test_separate_rings_are_exact(large):
    data = from_rows([edge for first in range(0, 160, 4) for edge in ring(4, first)] + large)
    table = fit_graph(data, steps=8).pairwise(range(160))
    assert_close(table, torch.tensor(csgraph.dijkstra(data.graph.forward)[:160, :160]).float())


@pytest.mark.parametrize("budget", [2**25, 40])
def test_reachability_in_a_dag_with_and_beyond_its_index(budget, monkeypatch):
    monkeypatch.setattr(reachability, "_MAX_BOUNDS", budget)
    rng, nodes = np.random.default_rng(0), np.arange(70)
    edges = rng.permutation(70)[np.sort(rng.integers(70, size=(2, 150)), axis=0)]
    edges = edges[:, edges[0] != edges[1]]
    true = np.isfinite(
        csgraph.dijkstra(
            sparse.coo_array((np.ones(edges.shape[1]), edges.astype(np.int32)), (70, 70))
        )
    )
    reachable = reachability.Reachability(nodes, edges)
    assert (reachable(nodes[:, None], nodes) == true).all()
    assert [reachable.one(a, 5) for a in range(70)] == true[:, 5].tolist()


def test_queries_on_a_shuffled_tree_need_no_search_and_linear_memory(monkeypatch):
    rng, children = np.random.default_rng(0), np.arange(1, 2000)
    names = rng.permutation(2000)
    reachable = reachability.Reachability(
        np.arange(2000), names[np.stack([children // 2, children])]
    )
    monkeypatch.delattr(csgraph, "breadth_first_order")
    assert reachable(names[:1], names).all()
    assert not reachable(names[1:], names[:1]).any()
    assert len(reachable._bounds) == 2 * 2000


def test_a_fit_on_one_rank_waits_for_no_other(monkeypatch):
    def collective(*args, **kwargs):
        raise AssertionError("The other ranks would never answer.")

    data = GraphDataModule(one_way_grid(5), batch_size=32, batches_per_epoch=2)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_, **__: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_, **__: 0)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda *_, **__: "gloo")
    for name in ("all_gather", "all_reduce", "barrier", "broadcast"):
        monkeypatch.setattr(torch.distributed, name, collective)
    assert fit_graph(data, 4, steps=4, limit_val_batches=1.0).distance(0, 1) > 0


def test_distance_regression_with_any_encoder_and_head():
    data = GraphDataModule(one_way_grid(6) * 1e3, batch_size=256, batches_per_epoch=100)
    task = DistanceRegression(nn.Embedding(36, 16), tn.IQE(16, component_size=4), lr=0.05)
    fitter = trainer(max_epochs=4)
    fitter.fit(task, data)
    source, target, cost = listed(data.test_dataloader())
    reported = fitter.test(task, data, verbose=False)[0]["test_relative_error"]
    assert reported == pytest.approx(
        (task(source, target) / cost - 1).abs().mean().item(), rel=1e-4
    )
    assert reported < 0.3


@pytest.mark.parametrize(
    ("adjacency", "error", "message"),
    [
        (np.ones((2, 2)), TypeError, "sparse"),
        (sparse.coo_array(np.ones((2, 3))), ValueError, "square"),
        (sparse.coo_array([[0, -1], [1, 0]]), ValueError, "from 0 to 1 costs -1"),
        (sparse.coo_array([[0, np.nan], [1, 0]]), ValueError, "costs nan"),
        (sparse.coo_array(np.eye(2)), ValueError, "needs an edge"),
        (sparse.coo_array((10**9, 10**9)), ValueError, "over the limit"),
    ],
)
def test_bad_graphs(adjacency, error, message):
    with pytest.raises(error, match=message):
        GraphDataModule(adjacency)

import math

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.testing import assert_close

import torch_normnets as tn
from examples.road_distances import one_way_grid
from tests.training import trainer
from torch_normnets.datamodules import GraphDataModule, pairs
from torch_normnets.tasks import DistanceRegression, GraphDistance, fit_graph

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
def test_training_beats_its_start_in_any_unit_without_landmark_pairs(unit):
    data = GraphDataModule(one_way_grid(16) * unit, batch_size=1024)
    models = [fit_graph(data, 16, steps=steps) for steps in (1, 400)]
    source, target, cost = listed(data.test_dataloader())
    assert data.landmarks.isdisjoint([*source.tolist(), *target.tolist()])
    before, after = ((model(source, target) / cost - 1).abs().mean() for model in models)
    assert after < min(0.8 * before, 0.06)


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


CLEAN = "source,target,weight\nNAN,007,1.5\n007,7,2\n7,Köln,1234.25\nKöln,NAN,0\nNAN,007,9\n"


def read(tmp_path, content, **options):
    path = tmp_path / "edges.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return GraphDataModule.from_csv(path, **options)


GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " ", ", ", "   ")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", ",\n")),
        GERMAN,
        GERMAN.replace("1234", "1.234"),
        "sep=;\n" + GERMAN,
        CLEAN.replace("1234.25", '"1,234.25"'),
        CLEAN.replace("1.5", '"1,5"').replace("1234.25", '"1 234,25"'),
        CLEAN.replace("source,target,weight", ' Source ,TARGET,"Weight"'),
        "Roads by source target and weight\n\n" + CLEAN,
        "# " + CLEAN + "# the end\n",
        CLEAN + CLEAN,
        "".join(f"x,{line}\n" for line in CLEAN.splitlines()),
    ],
)
def test_edge_lists_as_people_save_them(content, tmp_path):
    data = read(tmp_path, content)
    assert data.labels == ["NAN", "007", "7", "Köln"]
    assert [data.distance("007", label) for label in data.labels] == [1236.25, 0, 2, 1236.25]
    assert data.distance("NAN", "007") == 1.5


def test_options_of_the_reader(tmp_path):
    content = "from;to;km\n1;2;1,250\n2;3;900\n"
    columns = {"source": "from", "target": "to"}
    assert read(tmp_path, content, **columns, weight=None).distance(1, 3) == 2
    assert read(tmp_path, content, **columns, weight="km", decimal=".").distance(3, 1) == math.inf
    both_ways = read(tmp_path, content, **columns, weight="km", decimal=",", directed=False)
    assert both_ways.distance(3, 1) == 901.25
    assert_close(both_ways.node_index(np.array([3, 1])), torch.tensor([2, 0]))
    with pytest.raises(KeyError, match="no node '0'"):
        both_ways.node_index([0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (CLEAN.replace(",2\n", f",{bad}\n"), "line 3")
            for bad in ("-2", "", "two", "nan", "inf", "2,5", "1_0")
        ),
        ("A title\n" + CLEAN.replace("007,7", ",7"), "line 4: source is missing"),
        ("source;target;weight\na;b;1,250\nb;a;900\n", "line 2.*decimals or thousands"),
        ("from,to,cost\na,b,1\n", "likeliest one has from, to, cost"),
        ("source,target,weight,Weight\na,b,1,2\n", "two columns"),
        ("source,target,weight\n", "no edges"),
        ("", "no header"),
    ],
)
def test_bad_edge_lists_name_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)

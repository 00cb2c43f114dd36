import csv
import gzip
import math
import unicodedata

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_normnets.datamodules import GraphDataModule, edge_list

pytestmark = pytest.mark.filterwarnings("ignore:.*nodes lie outside")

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
        CLEAN.replace("007,7,2", '#a,c,1\n# an "odd, "quote\n007,7,2'),
        CLEAN.replace(",", " ").replace("007 7", "# night\n# a b 1\n007 7"),
        CLEAN.replace("Köln", unicodedata.normalize("NFD", "Köln"), 1),
        CLEAN.replace("weight", "weight,shape").replace(",2\n", f',2,"{"1 2, " * 30_000}"\n'),
        CLEAN.replace("weight", "weight,note").replace(
            ",2\n", ',2,"slow\nat night, or so, I hear"\n'
        ),
        CLEAN.replace("\n", ";\n"),
        "~ " + CLEAN.replace(",", " ").replace("\n", " ;\n"),
        "<ORIGINAL HEADER>~\tSource\tTarget\tWeight\t;\n<END OF METADATA>\t\t\n\n~"
        + "".join(f"\t{line}\t;\n" for line in CLEAN.replace(",", "\t").splitlines()),
        "".join(f"x,{line}\n" for line in CLEAN.splitlines()),
    ],
    ids=lambda content: ascii(content[:20]),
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
        ("a,b,1\nb,a,2\n", "source=0, target=1, weight=2"),
        ("source\ttarget\tweight\na\tb\t1.250\nb\ta\t900\n", "line 2.*decimals or thousands"),
        (CLEAN.replace("007,7", '"007,7'), "line 3: a quote"),
        (CLEAN.replace("007,7", '"007,7').replace("Köln,NAN", 'Köln",NAN'), "line 3: a quote"),
        (CLEAN.replace("weight", "weight,note").replace(",2\n", ',2,"6 wide\n'), "line 3: a quote"),
        ("source,target,weight\na,#1,1\n#1,a,2\n", "line 3: this may be a comment"),
        ("c roads\np sp 2 1\na 1 2 803\n", "DIMACS.*from_edges"),
    ],
)
def test_bad_edge_lists_name_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("columns", [{}, {"source": 0, "target": 1, "weight": 2}])
@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
def test_a_file_without_a_header_keeps_its_first_edge(columns, separator, tmp_path):
    content = "# roads\n5 6 1.5\n6 7 2\n".replace(" ", separator)
    assert read(tmp_path, content, **columns).distance(5, 7) == 3.5


def test_columns_by_number(tmp_path):
    assert read(tmp_path, "Roads of 2024\n\n5,6,1.5\n6,7,2\n").labels == ["5", "6", "7"]
    assert (
        read(tmp_path, "1,5 a b\n2 b c\n", source=1, target=2, weight=0).distance("a", "c") == 3.5
    )
    assert read(tmp_path, "a b\nb c\n", source=0, target=1, weight=None).distance("a", "c") == 2
    with pytest.raises(ValueError, match="line 1: the field 2 'weight'"):
        read(tmp_path, CLEAN, source=0, target=1, weight=2)
    with pytest.raises(ValueError, match="weight=None"):
        read(tmp_path, CLEAN, source=0, target=1)


def test_gzip(tmp_path, monkeypatch):
    path, packed = tmp_path / "edges.csv.gz", gzip.compress(CLEAN.encode())
    path.write_bytes(packed)
    assert GraphDataModule.from_csv(path).distance("NAN", "7") == 3.5
    monkeypatch.setattr(edge_list, "MAX_BYTES", 20)
    with pytest.raises(ValueError, match="over 20 bytes"):
        GraphDataModule.from_csv(path)
    path.write_bytes(packed[:-9])
    with pytest.raises(ValueError, match="not a whole gzip file"):
        GraphDataModule.from_csv(path)


def test_a_type_column_says_which_edges_lead_back(tmp_path):
    content, limit = (
        "Source,Target,Type,Weight\na,b,Undirected,1\nb,c,Directed,2\n",
        csv.field_size_limit(),
    )
    data = read(tmp_path, content)
    assert [data.distance(*pair) for pair in ("ba", "ac", "cb")] == [1, 3, math.inf]
    assert read(tmp_path, content, directed=True).distance("b", "a") == math.inf
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ("utf-8", None),
        ("utf-8-sig", "utf-8-sig"),
        ("utf-8", "utf_8_sig"),
        ("utf-8-sig", "UTF8"),
        ("gb18030", "gb18030"),
    ],
)
def test_rare_characters_are_not_garbled(saved, given, tmp_path):
    content = "source,target,weight\n①,Zürich,523\n".encode(saved)
    assert read(tmp_path, content, encoding=given).labels == ["①", "Zürich"]


def test_a_quoted_label_may_start_with_the_comment_sign(tmp_path):
    assert read(tmp_path, 'source,target,weight\na,#1,1\n"#1",a,2\n').distance("#1", "a") == 2


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, iter])
def test_from_edges(kind):
    data = GraphDataModule.from_edges(kind([30, 10, 30]), kind([10, 20, 10]), kind([5, 0, 2]))
    assert data.labels == ["30", "10", "20"]
    assert [data.distance(30, "20"), data.distance(20, 30)] == [2, math.inf]


def test_from_the_columns_of_a_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": ["x", "y"], "b": ["y", "z"], "km": [1.5, 2]}, index=[7, 3])
    data = GraphDataModule.from_edges(frame.a, frame.b, frame.km, directed=False)
    assert data.distance("z", "x") == 3.5
    assert data.node_index(frame.b).tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"target\[1\] is <NA>"):
        GraphDataModule.from_edges(frame.a, pandas.array([1, None], dtype="Int64"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (([1, 2], [2]), "2 and 1 items"),
        (([], []), "one or more"),
        (([1, math.nan], [2, 1]), r"source\[1\] is nan"),
        (([1, 2], [None, 1]), r"target\[0\] is None"),
        (([1, 2], [2, 1], [1]), "weight has 1 items"),
        (([1, 2], [2, 1], [1, -3]), r"weight\[1\] is -3"),
        (([1, 2], [2, 1], [1, None]), "not a finite number"),
        (([1, 2], [2, 1], [1, "far"]), "one number for each pair"),
    ],
)
def test_bad_columns_name_the_cause(columns, message):
    with pytest.raises(ValueError, match=message):
        GraphDataModule.from_edges(*columns)


@pytest.mark.parametrize("kind", ["Graph", "DiGraph", "MultiGraph", "MultiDiGraph"])
def test_from_networkx_agrees_with_its_own_search(kind):
    networkx, rng = pytest.importorskip("networkx"), np.random.default_rng(0)
    graph = getattr(networkx, kind)()
    graph.add_node("alone")
    for a, b, cost in rng.integers(8, size=(30, 3)).tolist():
        graph.add_edge((a, 0), (b, 0), minutes=cost)
    data = GraphDataModule.from_networkx(graph, weight="minutes")
    for a, costs in networkx.all_pairs_dijkstra_path_length(graph, weight="minutes"):
        assert [data.distance(a, b) for b in graph] == [costs.get(b, math.inf) for b in graph]
    with pytest.raises(ValueError, match=r"no 'weight', only \['minutes'\]"):
        GraphDataModule.from_networkx(graph)
    assert GraphDataModule.from_networkx(networkx.path_graph(4)).distance(3, 0) == 3

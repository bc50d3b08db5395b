import pickle

import geoopt
import numpy as np
import pytest
import scipy.sparse
import torch

from benchmarks.elsewhere.graph_data import read_graph
from benchmarks.elsewhere.graph_networks import (
    Convolution,
    Training,
    f1,
    neighbour_mean,
    refit,
    train,
)


def nodes(count, classes):
    """Noisy features of the label, and edges within classes."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(0).random((count, 6))
    edges = [(k, k + classes) for k in range(count - classes)]
    return scipy.sparse.csr_matrix(np.eye(6)[labels] + noise), labels, edges


@pytest.fixture
def disease(tmp_path):
    features, labels, edges = nodes(100, 2)
    scipy.sparse.save_npz(tmp_path / "disease_nc.feats.npz", features)
    np.save(tmp_path / "disease_nc.labels.npy", labels.astype(float))
    (tmp_path / "disease_nc.edges.csv").write_text("".join(f"{a},{b}\n" for a, b in edges))
    return tmp_path


@pytest.fixture
def pubmed(tmp_path):
    pytest.importorskip("torch_geometric")
    features, labels, edges = nodes(560, 3)  # The layout fixes 500 validation nodes.
    test, hot = np.arange(559, 529, -1), np.eye(3)[labels]
    parts = {"x": features[:30], "allx": features[:530], "tx": features[test]}
    parts |= {"y": hot[:30], "ally": hot[:530], "ty": hot[test]}
    raw = tmp_path / "PubMed" / "raw"
    raw.mkdir(parents=True)
    for name, part in (parts | {"graph": {a: [b] for a, b in edges}}).items():
        (raw / f"ind.pubmed.{name}").write_bytes(pickle.dumps(part))
    np.savetxt(raw / "ind.pubmed.test.index", test, "%d")
    return tmp_path


def test_the_convolution_matches_geoopt():
    ball, layer, x = geoopt.PoincareBall(), Convolution(5, 3), 0.3 * torch.randn(3, 5)
    torch.nn.init.normal_(layer.bias, std=0.3)
    moved = ball.mobius_matvec(layer.weight.mT, ball.expmap0(x))
    moved = ball.logmap0(ball.mobius_add(moved, ball.expmap0(layer.bias)))
    expected = torch.stack([moved[:2].mean(0), moved.mean(0), moved[1:].mean(0)])
    neighbours = neighbour_mean(torch.tensor([[0, 1, 1], [1, 0, 2]]), 3)
    ours = layer(x, neighbours)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "sizes"), [("disease", [30, 10, 60]), ("pubmed", [30, 500, 30])])
@pytest.mark.parametrize("strength", [None, 2.0])
def test_a_folder_is_read_and_learned(request, name, sizes, strength):
    graph = read_graph(request.getfixturevalue(name), name.upper())
    assert [len(part) for part in graph[3:]] == sizes
    assert len(torch.cat(graph[3:]).unique()) == sum(sizes)
    run = train(graph, Training(strength, dropout=0.1, epochs=25), 0)
    assert f1(graph, run.predictions, graph.test) > 90
    assert f1(graph, refit(graph, run.features, 0), graph.test) > 90


def test_training_does_not_read_the_test_labels(disease):
    graph = read_graph(disease, "disease")
    blind = graph._replace(labels=graph.labels.index_fill(0, graph.test, 0))
    first, second = (train(g, Training(epochs=15), 0).features for g in (graph, blind))
    assert first.equal(second)


def test_edges_as_a_spreadsheet_saves_them(disease):
    clean, path = read_graph(disease, "disease").edges, disease / "disease_nc.edges.csv"
    path.write_text("\ufeff" + path.read_text().replace(",", ";") + ";\n\n", encoding="utf-8")
    assert read_graph(disease, "disease").edges.equal(clean)


def test_bad_folders_name_their_cause(disease):
    with pytest.raises(ValueError, match=r"0 files named ind\.cora\.graph"):
        read_graph(disease, "cora")
    (disease / "disease_nc.edges.csv").write_text("0,1\n1,100\n")
    with pytest.raises(ValueError, match=r"line 2 .* from 0 to 99"):
        read_graph(disease, "disease")
    features = disease / "disease_nc.feats.npz"
    features.write_bytes(features.read_bytes()[:200])
    with pytest.raises(ValueError, match="truncated"):
        read_graph(disease, "disease")


def test_cora_has_the_standard_split(shared_data):
    pytest.importorskip("torch_geometric")
    graph = read_graph(shared_data / "cora", "cora")
    assert graph.features.shape == (2708, 1433)
    assert [len(part) for part in graph[3:]] == [140, 500, 1000]

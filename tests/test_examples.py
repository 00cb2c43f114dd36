"""Every example at a small size, with an assertion on its result."""

import runpy
import string
import sys
from pathlib import Path

import pytest
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import (
    continual_learning,
    demo,
    exact_answers,
    fine_tuning,
    hull_questions,
    hull_study,
    penalty_vs_projection,
    quasimetric_rl,
    retrieval,
    road_distances,
    sparsity,
    wasserstein_critic,
)


def test_demo(tmp_path, capsys):
    limited, errors = demo.main(["--out", "out", "--digit-epochs", "40", "--hull-epochs", "30"])
    assert min(limited["MaxNorm"][0], limited["NormBudget"][0]) > limited["unconstrained"][0] + 0.05
    assert limited["MaxNorm"][1] == pytest.approx(demo.GROWTH, rel=1e-5)
    assert limited["NormBudget"][2] == pytest.approx(demo.BUDGET, rel=1e-5)
    assert errors["Polyhedral"] < 1e-5 < 1e-3 < errors["Mahalanobis"]
    assert "tensorboard --logdir out/tensorboard" in capsys.readouterr().out
    assert (tmp_path / "out/contours.png").exists()
    curves = EventAccumulator("out/tensorboard/digits/NormBudget/version_0").Reload()
    assert curves.Scalars("NormBudget/multiplier")[-1].value > 0


def test_exact_answers():
    for found in exact_answers.main([]):
        exact, ours, alone = found.values()
        assert ours == pytest.approx(exact, abs=1e-3)
        assert alone != pytest.approx(exact, abs=5e-3)


def test_continual_learning():
    free, limited = continual_learning.main(
        ["--tasks", "25", "--seeds", "0", "--decays", "0", "--lr", "0.02"]
    ).values()
    assert limited[1] > free[1] + 0.1


def test_fine_tuning_of_a_tiny_random_model(monkeypatch):
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    Path("tiny").mkdir()
    Path("tiny/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *pieces]))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=60, num_hidden_layers=1, **sizes)
    (first := transformers.BertModel(config)).save_pretrained("tiny")
    models, tuned = [], fine_tuning.tuned
    monkeypatch.setattr(fine_tuning, "tuned", lambda *x: models.append(tuned(*x)) or models[-1])
    fine_tuning.main(["--model", "tiny", "--steps", "9", "--seeds", "0", "--only", "limit 0.003"])
    then, now = (x.encoder.layer[0].output.dense.weight for x in (first, models[0].encoder))
    assert ((now - then).norm() / then.norm()).item() == pytest.approx(0.003, rel=1e-3)


def test_wasserstein_critic(monkeypatch):
    monkeypatch.setattr(
        wasserstein_critic, "METHODS", dict([*wasserstein_critic.METHODS.items()][:2])
    )
    ours, flattened = wasserstein_critic.main(["--steps", "60", "--seeds", "0"]).values()
    assert 0.2 < ours[0] <= ours[1] < 1 < flattened[0]


def test_penalty_vs_projection():
    results = penalty_vs_projection.main(["--steps", "100", "--seeds", "1", "--rates", "0.05", "3"])
    assert results[0.05, "NormPenalty(2e-3)"][3] < results[0.05, "none"][3]
    assert results[3, "MaxNorm(0.75)"][3] <= 0.75 * 266**0.5 < results[3, "none"][3]


def test_hull_study(tmp_path):
    errors = hull_study.main(
        ["--seeds", "0", "--shapes", "diamond", "--sizes", "128", "--steps", "20"]
    )
    assert errors[1.5, "diamond", 128, "polytope search"][0] < 1e-15
    assert errors[1.0, "diamond", 128, "Mahalanobis"][0] > 1e-3
    assert "diamond 128" in (tmp_path / "outputs/hull_study/tables.md").read_text()


def test_hull_questions(monkeypatch):
    monkeypatch.setattr(hull_questions, "SHAPES", ["asymmetric"])
    wide, tiny, mlp = hull_questions.main(["--seeds", "0", "--steps", "25"]).values()
    assert wide["ours, 32 × 4"] < wide["paper's form, 32 × 4"]
    assert tiny["+ best of nine sizes on them"] <= tiny["Deep Norm, Adam, float32"]
    assert [row[-1] > 0 for row in mlp.values()] == [True, False]


def test_road_distances(tmp_path):
    assert road_distances.main(["--side", "14", "--steps", "150"]) < 0.05
    edges = road_distances.one_way_grid(14)
    rows = (
        f"n{a};n{b};{cost}\n" for a, b, cost in zip(edges.row, edges.col, edges.data, strict=True)
    )
    (tmp_path / "town.csv").write_text("From;To;Weight\n" + "".join(rows))
    assert (
        road_distances.main(["town.csv", "--source", "from", "--target", "to", "--steps", "50"])
        < 0.05
    )


def test_quasimetric_rl():
    ((success, detour),) = quasimetric_rl.main(
        ["--rooms", "2", "--layouts", "1", "--steps", "1200"]
    )
    assert success > 0.9
    assert detour < 0.05


def test_sparsity(capsys):
    accuracy, densities = sparsity.main(["--epochs", "40", "--density", "0.5"])
    assert accuracy > 0.93
    assert max(densities) < 0.505
    assert "recent value" in capsys.readouterr().out


def test_retrieval():
    before, after = retrieval.main(["--steps", "100"])
    assert before < 0.93 < after


@pytest.mark.parametrize(
    "path", sorted(Path(demo.__file__).parent.glob("[a-z]*.py")), ids=lambda path: path.stem
)
def test_each_is_a_script_whose_help_shows_the_defaults(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--help"])
    monkeypatch.setitem(sys.modules, "examples", None)  # a script cannot import its own package
    for name in [name for name in sys.modules if name.startswith("examples.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(path.parent)
    with pytest.raises(SystemExit):
        runpy.run_path(str(path), run_name="__main__")
    text = " ".join(capsys.readouterr().out.split())
    assert text.count("(default: ") >= text.partition(" options: ")[0].count("[--") > 0

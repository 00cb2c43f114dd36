"""The benchmarks still run. Their figures are never asserted on."""

import importlib

import pytest

from benchmarks import NAMES

OPTIONS = {"distances": ["--parts", "forward", "backward", "paired", "mahalanobis"]}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:The fit ended while")
def test_each_prints_a_table(name, device, capsys):
    options = ["--quick", "--device", device, *OPTIONS.get(name, [])]
    importlib.import_module(f"benchmarks.{name}").main(options)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert any(character.isdigit() for character in "".join(lines[2:]))

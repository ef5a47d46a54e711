"""`pkjax reproduce`."""

import json

import pytest

from pkjax._src.cli import experiments, main


@pytest.mark.long
def test_reproduce_reports_expected_outcomes_and_saves_outputs(tmp_path, capsys):
    assert main.main(["reproduce", "--json", "--out", str(tmp_path)]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary == json.loads((tmp_path / "claims.json").read_text())
    assert {claim["experiment"] for claim in summary["claims"]} == set(experiments.EXPERIMENTS)
    assert [claim["source"] for claim in summary["claims"] if not claim["held"]] == [
        "Proposition 3",
        "Sphere bandit",
    ]
    assert {claim["figure"] for claim in summary["claims"]} - {None} == {
        path.name for path in tmp_path.glob("*.png")
    }
    rows = (tmp_path / "claims.md").read_text(encoding="utf-8").splitlines()
    assert len(rows) == len(summary["claims"]) + 2 and {row.count("|") for row in rows} == {6}


def test_reproduce_exits_with_status_1_if_claim_fails(monkeypatch, capsys):
    claim = experiments._Claim("Lemma 0", "1 is 2", "1", False)
    monkeypatch.setitem(experiments.EXPERIMENTS, "theorem1", lambda key, panels: [claim])
    assert main.main(["reproduce", "--only", "theorem1"]) == 1
    assert "Held: no" in capsys.readouterr().out

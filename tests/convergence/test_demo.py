import json

import pytest


@pytest.mark.slow
def test_demo_recovers_most_features(run_cli, tmp_path):
    metrics = json.loads(run_cli("demo", "--out", tmp_path, "--json", "--quiet"))

    assert metrics["mcc"] > 0.88
    assert metrics["f1"] > 0.88
    records = json.loads((tmp_path / "details.json").read_text())["features"]
    found_count = sum(record["verdict"] == "found" for record in records)
    assert found_count == metrics["verdicts"]["found"]
    assert found_count > 0.7 * len(records)

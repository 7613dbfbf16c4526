from sae.cli.output import format_metrics


def test_format_metrics_aligns_scalars_and_sections():
    metrics = {"rows": 12345, "l0": 3.14159, "shrinkage": None, "verdicts": {"found": 3}}

    assert format_metrics(metrics).splitlines() == [
        "rows                  12,345",
        "l0                    3.142",
        "shrinkage             undefined",
        "",
        "verdicts",
        "  found                       3",
    ]


def test_format_metrics_prints_one_verbatim_line_per_record():
    long_error = "[bold]:warning: " + "word " * 100 + "end"
    records = [{"run": "a", "l0": 4.0}, {"run": "b\nc", "error": long_error}]

    assert format_metrics({"runs": records}).splitlines() == ["run  l0  error", "a    4", f"b c      {long_error}"]

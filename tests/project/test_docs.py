"""The manual's examples run, its links resolve, and it documents every setting and metric."""

import dataclasses
import inspect
import re
import shlex

import pytest
import torch

import sae
from sae import superposition
from sae.cli.arguments import parse_arguments
from sae.config.schemas import CaptureConfig, TrainConfig, WorldConfig
from sae.config.superposition import CapacityConfig, CircuitsConfig, ToyConfig
from sae.models.base import ARCHITECTURES
from tests.helpers.files import REPOSITORY_ROOT

README = REPOSITORY_ROOT / "README.md"
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [README, *sorted(DOCS_DIRECTORY.glob("*.md"))]


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text(encoding="utf-8")


def list_python_examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def get_python_example(text):
    return list_python_examples(text)[0]


def run_example(code, **variables):
    exec(code, variables)
    return variables


def list_commands(text):
    """Return the arguments of each `sae` command in the text."""
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"(?m)(?:^|-m )(sae [a-z].*)$", text)]


def find_undocumented(names, page_name):
    return [name for name in names if f"`{name}`" not in read_page(page_name)]


@pytest.fixture
def restore_architectures():
    registered = dict(ARCHITECTURES)
    yield
    ARCHITECTURES.clear()
    ARCHITECTURES.update(registered)


def test_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    run_example(get_python_example(read_page("python.md")))

    assert (tmp_path / "runs/example/sae.safetensors").exists()


def test_custom_architecture_example_runs(tmp_path, monkeypatch, restore_architectures):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    variables = run_example(get_python_example(read_page("extending.md")))

    # Seeds give 0.79 to 0.83.
    assert variables["run"].metrics["explained_variance"] > 0.75
    assert variables["run"].metrics["l0"] == pytest.approx(4, rel=0.1)
    assert variables["model"].log_gain.any()
    settings = {"samples": 100, "quiet": True}
    for source in ({"init": "runs/tanh"}, {"config": "runs/tanh/config.toml"}):
        assert sae.train(variables["x"], **source, **settings).sae.options == {"steepness": 1.5}
    for options, message in (({"steep": 1}, "steepness"), ({"steepness": torch.ones(())}, "cannot be saved")):
        with pytest.raises(sae.UserError, match=message):
            sae.train(variables["x"], arch="tanh", options=options, **settings)


def test_loss_terms_example_runs():
    variables = run_example(list_python_examples(read_page("extending.md"))[1], sae=sae)
    selected = sae.Codes.from_dense(torch.ones(2, 300))

    terms = variables["terms"](sae.SAE(4, 300), selected)

    assert terms.values.count_nonzero() == 2 * 300
    assert terms.also[0].count_nonzero() == 2 * 256


def test_superposition_example_runs():
    variables = run_example(get_python_example(read_page("lab.md")))

    assert variables["run"].metrics["mcc"] > 0.95


def test_superposition_names_are_documented(trained_run):
    metrics = sae.capacity(sae=trained_run.sae)
    names = [name for config in (ToyConfig, CapacityConfig, CircuitsConfig) for name in config.get_field_names()]
    names += [*metrics, *metrics["measured"]]
    names += [name for name, value in vars(superposition).items() if callable(value)]

    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", read_page("lab.md"))] == []


def test_latent_inspection_example_runs(text_run, capsys):
    code = get_python_example(read_page("dashboards.md"))
    code = code.replace('"runs/first"', "run").replace('"caches/gpt2-6"', 'run / "cache"')

    run_example(code, run=text_run.folder)

    assert "Latent 12 fires on" in capsys.readouterr().out


def test_tutorial_python_examples_run(text_run, capsys):
    code = "".join(list_python_examples(read_page("tutorial.md")))
    code = code.replace('"runs/tutorial"', "run").replace('"caches/gpt2-3"', 'run / "cache"')
    code = code.replace("tokens=25", "tokens=3")

    variables = run_example(code, run=text_run.folder)

    assert f"Latent {variables['latent']} fires on" in capsys.readouterr().out


def test_readme_links_to_every_page():
    readme = README.read_text(encoding="utf-8")

    assert [path.name for path in DOCS_DIRECTORY.glob("*.md") if f"](docs/{path.name})" not in readme] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_documented_commands_parse(path):
    text = path.read_text(encoding="utf-8").replace("\\\n", "")
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for arguments in list_commands(re.sub(r"\$\(.*\)", "FILES", block)):
            assert parse_arguments(arguments)["command"] == arguments[0]


@pytest.mark.parametrize("path", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        linked_path = path.parent / target if target else path
        assert linked_path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", linked_path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_readme_examples_run(run_cli, text_run, tmp_path, monkeypatch):
    """Uses a tiny model and few samples. `sae demo` and `sae toy` have their own tests."""
    monkeypatch.chdir(tmp_path)
    readme = README.read_text(encoding="utf-8")
    source_directory = text_run.folder.parent
    replacements = {"openai-community/gpt2": source_directory / "lm", "6": 1, "12288": 128, "20": 2, "40": 4}
    replacements |= dict.fromkeys(("corpus.txt", "other.txt"), source_directory / "text.txt")

    for command, *arguments in list_commands(readme):
        if command in ("train", "sweep"):
            arguments.append("--samples=3000")
        if command not in ("demo", "toy"):
            run_cli(command, *(replacements.get(argument, argument) for argument in arguments))
    variables = run_example(get_python_example(readme))

    assert variables["codes"].shape == (100, 128)
    assert len([*tmp_path.glob("runs/**/report.html")]) == 6


def test_every_setting_is_documented():
    assert find_undocumented(TrainConfig.get_field_names() + CaptureConfig.get_field_names(), "settings.md") == []


def test_documented_defaults_match_config():
    table_rows = [line for line in read_page("settings.md").splitlines() if line.startswith("| `")]
    for field in dataclasses.fields(TrainConfig):
        if field.default is not None and not isinstance(field.default, bool):
            (row,) = [row for row in table_rows if f"`{field.name}`" in row.split("|")[1]]
            assert str(field.default) in row.split("|")[3], field.name


def test_documented_signatures_match_functions():
    calls = re.findall(r"`sae\.([a-z_]+)\(([^`]*)\)`", read_page("python.md"))
    assert len(calls) > 15
    for name, arguments in calls:
        positional = [argument.partition("=")[0] for argument in arguments.partition("*")[0].split(", ")]
        positional = [argument for argument in positional if argument not in ("", "…")]
        parameters = inspect.signature(getattr(sae, name)).parameters.values()
        expected = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
        assert positional == expected[: len(positional)], name


def test_recovery_settings_and_metrics_are_documented(trained_run):
    world = sae.World(features=64, width=32, rows=1000)
    recovery_metrics = sae.evaluate(trained_run.sae, world).keys() - trained_run.metrics.keys()
    comparison_metrics = sae.compare(trained_run.sae, trained_run.sae, details=True)

    names = [*WorldConfig.get_field_names(), *recovery_metrics, *comparison_metrics]

    assert find_undocumented(names, "recovery.md") == []


def test_every_logged_metric_is_documented(trained_run):
    assert find_undocumented({name for record in trained_run.history for name in record}, "metrics.md") == []

import ast
import graphlib
import importlib.metadata
import re
import subprocess
import sys
import tomllib

import numpy as np

from tests.helpers.files import REPOSITORY_ROOT

LAYERS = [
    ["errors"],
    ["utils"],
    ["codes", "config", "layout", "origin"],
    ["kernels", "lm"],
    ["data", "models"],
    ["evaluation", "formats", "training"],
    ["analysis", "superposition"],
    ["dashboards"],
    ["runs"],
    ["api"],
    ["__init__"],
    ["cli"],
    ["__main__"],
]
LAYER_INDEX = {package: index for index, packages in enumerate(LAYERS) for package in packages}
MODULE_PATHS = {
    ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (REPOSITORY_ROOT / "sae").rglob("*.py")
}


def list_imports(path):
    """Return the modules that the file imports anywhere, also inside functions and under TYPE_CHECKING."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            modules |= {name if name in MODULE_PATHS else node.module for name in names}
    return modules


def get_package(module):
    return f"{module}.__init__".split(".")[1]


def list_packages_imported_by_command(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sae", *map(str, arguments)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_packages_import_only_lower_layers():
    for module, path in MODULE_PATHS.items():
        package = get_package(module)
        for imported in {get_package(name) for name in list_imports(path) & MODULE_PATHS.keys()} - {package}:
            assert LAYER_INDEX[imported] < LAYER_INDEX[package], f"{path} imports {imported}"


def test_modules_have_no_import_cycle():
    graph = {module: list_imports(path) & MODULE_PATHS.keys() for module, path in MODULE_PATHS.items()}

    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError

    assert len(order) == len(MODULE_PATHS)


def test_imported_packages_are_declared():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["dashboards"] + extras["gpu"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    imported = {name.partition(".")[0] for path in MODULE_PATHS.values() for name in list_imports(path)}
    distributions = importlib.metadata.packages_distributions()

    for package in imported - sys.stdlib_module_names - {"sae"}:
        assert {name.lower().replace("_", "-") for name in distributions.get(package, [package])} & declared, package


def test_help_imports_no_heavy_package():
    packages = list_packages_imported_by_command("train", "--help")

    assert "argparse" in packages
    assert not packages & {"torch", "numpy", "numba", "rich"}


def test_training_on_stored_activations_imports_no_language_model_package(activations, tmp_path):
    np.save(tmp_path / "x.npy", activations)

    arguments = ("train", "--data", tmp_path / "x.npy", "--samples", 1000, "--out", tmp_path / "run")
    packages = list_packages_imported_by_command(*arguments)

    assert "torch" in packages
    assert not packages & {"transformers", "datasets", "wandb", "pydantic"}

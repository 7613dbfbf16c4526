"""Files that other frameworks saved give their outputs here, and our exports give our outputs there."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import sae
from tests.helpers.formats import (
    FRAMEWORK_SAMPLE_DIRECTORIES,
    INPUTS,
    SAELENS_EXPORT_CASES,
    SPARSIFY_EXPORT_CASES,
    TOLERANCE,
    make_exportable_sae,
)

ignore_decoder_norm_warning = pytest.mark.filterwarnings("ignore:The pretrained SAE has decoder rows")


@pytest.fixture(params=FRAMEWORK_SAMPLE_DIRECTORIES, ids=lambda path: path.name)
def sample_directory(request):
    return request.param


@pytest.fixture
def imported_sae(sample_directory):
    return sae.load(sample_directory)


@pytest.fixture
def expected(sample_directory):
    """An input `x`, and the `latents` and `reconstruction` that the other framework computed for it."""
    return load_file(sample_directory / "expected.safetensors")


@pytest.fixture
def fine_tuning_data(imported_sae, expected):
    """The `data` and `target` arguments of `sae.train`: noisy copies of the sample's input."""
    torch.manual_seed(0)
    x = expected["x"].repeat(40, 1)
    x = x + 0.1 * torch.randn(x.shape)
    target = x[:, :1].expand(-1, imported_sae.out_width) if imported_sae.layout.is_transcoder else None
    return {"data": x, "target": target}


def assert_matches_framework(model, expected):
    assert_close(model.encode(expected["x"]), expected["latents"], **TOLERANCE)
    assert_close(model(expected["x"]), expected["reconstruction"], **TOLERANCE)


def test_imported_sae_matches_framework(imported_sae, expected):
    assert_matches_framework(imported_sae, expected)


def test_imported_sae_round_trips_through_native_format(imported_sae, expected, tmp_path):
    sae.save(imported_sae, tmp_path / "native.safetensors")

    assert_matches_framework(sae.load(tmp_path / "native.safetensors"), expected)


def test_imported_sae_round_trips_through_export(imported_sae, expected, tmp_path):
    format_name = "sparsify" if imported_sae.name == "groupmax" else "saelens"

    sae.export(imported_sae, format_name, tmp_path)

    assert_matches_framework(sae.load(tmp_path), expected)


def test_evaluate_reports_framework_l0(sample_directory, expected):
    imported_sae = sae.load(sample_directory, centred=False)  # The framework encoded `x` without centring it.
    target = expected["reconstruction"] if imported_sae.layout.is_transcoder else None
    expected_l0 = expected["latents"].count_nonzero() / len(expected["x"])

    metrics = sae.evaluate(imported_sae, expected["x"], target=target, details=True)

    assert metrics["l0"] == pytest.approx(expected_l0)


@ignore_decoder_norm_warning
def test_fine_tuning_starts_from_imported_sae(imported_sae, fine_tuning_data):
    x = fine_tuning_data["data"][:50]

    run = sae.train(
        **fine_tuning_data, init=imported_sae, samples=4, lr=1e-9, resample="none", unshrink=False, quiet=True
    )

    # Training normalizes the decoder rows, which changes a top-k selection.
    if not imported_sae.HAS_FIXED_L0:
        assert_close(run.sae(x), imported_sae(x), atol=2e-3, rtol=2e-3)


@ignore_decoder_norm_warning
def test_fine_tuning_lowers_error_of_imported_sae(imported_sae, fine_tuning_data):
    initial_error = sae.evaluate(imported_sae, **fine_tuning_data)["squared_error"]

    run = sae.train(**fine_tuning_data, init=imported_sae, samples=8000, quiet=True)

    assert run.sae.name == imported_sae.name
    assert run.sae.row_norm == imported_sae.row_norm
    assert run.metrics["squared_error"] < initial_error


@pytest.mark.parametrize("arch, layout_name", SAELENS_EXPORT_CASES)
def test_saelens_reproduces_exported_sae(arch, layout_name, tmp_path):
    sae_lens = pytest.importorskip("sae_lens")
    model = make_exportable_sae(arch, layout_name)
    model.origin = {"model": "openai-community/gpt2", "site": "6", "module": "h.6", "side": "output"}

    saelens_model = sae_lens.SAE.load_from_disk(sae.export(model, "saelens", tmp_path))

    assert_close(saelens_model.encode(INPUTS), model.encode(INPUTS), **TOLERANCE)
    assert_close(saelens_model(INPUTS), model(INPUTS), **TOLERANCE)
    assert saelens_model.cfg.metadata.model_name == "gpt2"
    assert saelens_model.cfg.metadata.hook_name == "blocks.6.hook_resid_post"


@pytest.mark.parametrize("arch, layout_name", SPARSIFY_EXPORT_CASES)
def test_sparsify_reproduces_exported_sae(arch, layout_name, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    sparsify = pytest.importorskip("sparsify")
    model = make_exportable_sae(arch, layout_name)

    sparsify_model = sparsify.SparseCoder.load_from_disk(sae.export(model, "sparsify", tmp_path))
    output = sparsify_model(INPUTS)

    z = torch.zeros(len(INPUTS), model.latents).scatter(1, output.latent_indices, output.latent_acts)
    assert_close(z, model.encode(INPUTS), **TOLERANCE)
    assert_close(output.sae_out, model(INPUTS), **TOLERANCE)

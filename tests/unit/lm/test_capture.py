import pytest
import torch
from torch.testing import assert_close

from sae.config.schemas import CaptureConfig
from sae.errors import UserError
from sae.lm.capture import ActivationCapture
from sae.lm.documents import TextSource
from tests.helpers.capture import SAMPLE_TEXT


def make_capture(model_directory, site, **settings):
    config = CaptureConfig(model=model_directory, site=site, text=__file__, **settings)
    return ActivationCapture(config, torch.device("cpu"), TextSource(config))


def capture_activations(capture, documents):
    [batch] = capture.token_pipeline.iterate_batches(documents)
    return capture.capture_batch(batch)[0]["activations"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "neox", "gemma2"])
def test_capture_of_transformer_lens_sites_sums_to_residual_stream(tiny_lm_directory, family):
    def capture_hook(name):
        return capture_activations(make_capture(tiny_lm_directory / family, f"blocks.1.hook_{name}"), [SAMPLE_TEXT])

    resid_mid = capture_hook("resid_pre") + capture_hook("attn_out")

    assert_close(resid_mid + capture_hook("mlp_out"), capture_hook("resid_post"))
    if family != "neox":  # NeoX runs attention and the MLP in parallel, so it has no resid_mid.
        assert_close(resid_mid, capture_hook("resid_mid"))


def test_capture_rejects_module_shared_between_layers(tiny_lm_directory):
    with pytest.raises(UserError, match="runs 3 times"):
        make_capture(tiny_lm_directory / "albert", "encoder.albert_layer_groups.0")


def test_capture_batch_stops_forward_pass_at_site(tiny_lm_directory):
    capture = make_capture(tiny_lm_directory / "gpt2", site=1)
    executed_blocks = []
    for block_index, block in enumerate(capture.model.h):
        block.register_forward_pre_hook(lambda *_, index=block_index: executed_blocks.append(index))

    capture_activations(capture, [SAMPLE_TEXT])

    assert executed_blocks == [0, 1]


def test_capture_batch_returns_rows_in_text_order_when_lengths_differ(tiny_lm_directory):
    capture = make_capture(tiny_lm_directory / "gpt2", site=1)
    documents = ["ab", SAMPLE_TEXT, "cdefg"]
    expected = torch.cat([capture_activations(capture, [document]) for document in documents])

    assert_close(capture_activations(capture, documents), expected)


@pytest.mark.parametrize("site, expected_block_count", [(0, 1), (["h.1.mlp", 0], 2), ([0, "ln_f"], 3)])
def test_capture_keeps_only_blocks_that_precede_a_site(tiny_lm_directory, site, expected_block_count):
    capture = make_capture(tiny_lm_directory / "gpt2", site)

    assert len(capture.model.h) == expected_block_count
    assert capture.compute_fingerprint() == make_capture(tiny_lm_directory / "gpt2", 2).compute_fingerprint()


def test_capture_masks_padding_for_bidirectional_model(tiny_lm_directory):
    capture = make_capture(tiny_lm_directory / "bert", site=1)
    documents = ["ab", "cdefg"]
    expected = torch.cat([capture_activations(capture, [document]) for document in documents])

    assert_close(capture_activations(capture, documents), expected)


def test_capture_runs_model_in_requested_dtype(tiny_lm_directory):
    capture = make_capture(tiny_lm_directory / "llama", site=1, model_dtype="bfloat16")

    assert capture_activations(capture, [SAMPLE_TEXT]).dtype == torch.bfloat16
    assert capture.get_site_origin("1").dtype == "bfloat16"


def test_capture_with_device_map_gives_same_activations(tiny_lm_directory):
    expected = capture_activations(make_capture(tiny_lm_directory / "llama", site=1), [SAMPLE_TEXT])

    capture = make_capture(tiny_lm_directory / "llama", site=1, device_map="auto")

    assert_close(capture_activations(capture, [SAMPLE_TEXT]), expected)


def test_capture_compiles_only_blocks_without_inner_site(tiny_lm_directory, monkeypatch):
    sites = [0, "h.1.mlp"]
    expected = capture_activations(make_capture(tiny_lm_directory / "gpt2", sites), [SAMPLE_TEXT])
    compiled_blocks = []

    def record_block(forward, **_options):
        compiled_blocks.append(forward.__self__)
        return forward

    monkeypatch.setattr(torch, "compile", record_block)
    capture = make_capture(tiny_lm_directory / "gpt2", sites, compile=True)

    assert compiled_blocks == [capture.model.h[0]]
    assert torch.equal(capture_activations(capture, [SAMPLE_TEXT]), expected)

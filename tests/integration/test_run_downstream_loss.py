"""The downstream loss that a run measures when it ends."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.analysis.spliced_forward import SplicedForward
from sae.cli.summary import format_run_summary
from sae.dashboards.diagnostics import check_run
from sae.data.replay_buffer import ReplayBuffer
from sae.errors import UserError
from sae.lm.partial_forward import BlockCache
from sae.lm.sequences import TokenSequence, pad_sequences
from sae.runs import downstream_evaluation
from tests.helpers.factories import make_random_sae
from tests.helpers.splicing import BOS_ID, sample_token_ids, save_causal_model, write_token_table

TRAINING_SETTINGS = {"arch": "topk", "latents": 64, "l0": 4, "samples": 2048, "quiet": True, "report": False}


@pytest.fixture(scope="module")
def capture_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("downstream")
    lm = save_causal_model("llama", directory / "lm")
    text_path = write_token_table(sample_token_ids(lm, 40), directory / "text.jsonl")
    return {"model": directory / "lm", "site": 0, "text": text_path}


@pytest.fixture(scope="module")
def run(capture_settings, tmp_path_factory):
    return sae.train(**capture_settings, out=tmp_path_factory.mktemp("run"), **TRAINING_SETTINGS)


def get_downstream_check(run):
    return next(check for check in check_run({"samples": 0, "latents": 64}, run.history) if "Downstream" in check.name)


def test_run_scores_text_of_held_out_rows_as_sae_eval_does(run, tmp_path):
    buffer = sae.data.buffer.open_buffer(sae.open_activations(run.folder / "cache"), None)
    spans = buffer.read_eval_spans()
    table_path = tmp_path / "held_out.jsonl"
    table_path.write_text("".join(f'{{"input_ids": {[BOS_ID, *span.token_ids.tolist()]}}}\n' for span in spans))

    expected = sae.downstream(run.sae, table_path, quiet=True)

    held_out_ids, _ = buffer.dataset.tokens.read_tokens(buffer.eval_indices)
    assert np.array_equal(np.concatenate([span.token_ids for span in spans]), held_out_ids)
    for name in ("ce_clean", "ce_increase", "ce_increase_stderr", "kl_sae", "downstream_tokens"):
        assert run.history[-1][name] == pytest.approx(expected[name], rel=1e-4)
    assert "ce_increase_stderr" in format_run_summary(run)


def test_standard_error_is_that_of_mean_over_sequences(run, tmp_path):
    hooked_model = sae.attach(run.sae)
    token_ids = sample_token_ids(hooked_model.lm, 4)
    *sequence_metrics, metrics = (
        sae.downstream(hooked_model, write_token_table(rows, tmp_path / "ids.jsonl"), quiet=True)
        for rows in (*token_ids.split(1), token_ids)
    )

    increases = [sequence["ce_increase"] for sequence in sequence_metrics]
    assert metrics["ce_increase_stderr"] == pytest.approx(np.std(increases, ddof=1) / 2, rel=1e-3)
    assert sequence_metrics[0]["ce_increase_stderr"] is None


def test_stream_keeps_tokens_of_held_out_rows_across_windows(capture_settings, monkeypatch):
    monkeypatch.setitem(sae.lm.token_pipeline.BATCH_TOKENS, "cpu", 512)
    buffers = []
    read_eval_spans = ReplayBuffer.read_eval_spans
    monkeypatch.setattr(ReplayBuffer, "read_eval_spans", lambda self: buffers.append(self) or read_eval_spans(self))
    # An embedding depends only on its token, so it shows which token a row belongs to.
    settings = capture_settings | {"site": "embed_tokens", "tokens": 2400, "buffer_rows": 500, "eval_rows": 200}

    run = sae.train(**settings, stream=True, **TRAINING_SETTINGS)

    token_ids = np.concatenate([span.token_ids for span in read_eval_spans(buffers[0])])
    embeddings = sae.attach(run.sae).lm.get_input_embeddings().weight[token_ids]
    assert torch.equal(next(buffers[0].iterate_eval_batches(200)), embeddings.bfloat16())
    assert run.metrics["kl_sae"] > 0


def test_cache_is_measured_only_on_request(run):
    default_run = sae.train(run.folder / "cache", **TRAINING_SETTINGS)
    measured_run = sae.train(run.folder / "cache", downstream_tokens=100, **TRAINING_SETTINGS)

    assert not {"ce_increase", "downstream_skipped"} & default_run.metrics.keys()
    assert 80 < measured_run.metrics["downstream_tokens"] <= 100


def test_default_token_count_follows_from_flops(capture_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(downstream_evaluation, "MIN_DEFAULT_TOKENS", 1)

    run = sae.train(**capture_settings, out=tmp_path, **TRAINING_SETTINGS)

    block_weights, head_weights = 4 * 32 * 32 + 3 * 32 * 48, 258 * 32
    run_cost = 40 * 63 * block_weights + 2048 * 64 * 32
    expected = downstream_evaluation.FLOP_FRACTION * run_cost / (block_weights + 3 * (block_weights + head_weights))
    assert run.metrics["downstream_tokens"] == pytest.approx(expected, abs=2)


def test_set_is_measured_by_member_and_as_a_whole(capture_settings, tmp_path):
    set_run = sae.train(**capture_settings | {"site": "all"}, per_site=True, out=tmp_path, **TRAINING_SETTINGS)

    assert all(0 < run.metrics["kl_sae"] < set_run.metrics["kl_sae"] for run in set_run.runs.values())


@pytest.mark.parametrize(
    "settings, expected_reason", [({"downstream_tokens": 0}, "is 0"), ({"site": [0, 1]}, "crosscoder")]
)
def test_check_is_not_judged_without_measurement(capture_settings, settings, expected_reason, tmp_path):
    check = get_downstream_check(sae.train(**capture_settings | settings, out=tmp_path, **TRAINING_SETTINGS))

    assert check.status == "not judged"
    assert expected_reason in check.message


def test_failed_measurement_keeps_trained_sae(capture_settings, tmp_path, monkeypatch, capsys):
    def raise_out_of_memory(*_args):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(downstream_evaluation, "compute_loss_metrics", raise_out_of_memory)

    run = sae.train(**capture_settings, out=tmp_path, **TRAINING_SETTINGS)

    assert torch.equal(sae.load(tmp_path).w_dec, run.sae.w_dec)
    assert get_downstream_check(run).status == "not judged"
    assert "The downstream loss was not measured" in capsys.readouterr().err


def test_explicit_request_is_refused_before_capture(capture_settings, activations, tmp_path):
    with pytest.raises(UserError, match="crosscoder"):
        sae.train(**capture_settings | {"site": [0, 1]}, downstream_tokens=100, out=tmp_path, **TRAINING_SETTINGS)
    assert not (tmp_path / "cache").exists()
    with pytest.raises(UserError, match="does not record a language model"):
        sae.train(activations, downstream_tokens=100, **TRAINING_SETTINGS)


@pytest.mark.parametrize("model_type, site", [("gpt2", "0"), ("gemma2", "layers.1.mlp"), ("granite", "1")])
def test_spliced_forward_equals_whole_forward_pass(model_type, site, tmp_path):
    save_causal_model(model_type, tmp_path)
    hooked_model = sae.attach(make_random_sae(32, 64), tmp_path, site=site)
    hooked_model.lm.config.final_logit_softcapping = hooked_model.lm.config.logits_scaling = 2.0
    batch = pad_sequences([TokenSequence([0, 5, 9, 7], [1, 2, 3]), TokenSequence([0, 4], [1])], hooked_model.lm.device)
    with hooked_model.replacing(where=batch.kept_mask):
        expected = hooked_model.lm(**batch.to_model_inputs()).logits[batch.kept_mask].log_softmax(1)
    forward = SplicedForward(hooked_model)
    forward.run_clean(batch)
    early_calls = []
    first_mlp = next(module for name, module in hooked_model.lm.named_modules() if name.endswith("0.mlp"))
    first_mlp.register_forward_hook(lambda *_: early_calls.append(True))

    actual = forward.head.compute_log_probs(forward.run_spliced(batch)[batch.kept_mask])

    assert_close(actual, expected)
    assert not early_calls


def test_block_with_side_effect_is_not_skipped(tmp_path):
    base_model = save_causal_model("gpt2", tmp_path).base_model
    shared_values = []
    base_model.h[0].mlp.register_forward_hook(lambda _module, _args, output: shared_values.append(output))
    base_model.h[1].mlp.register_forward_hook(lambda _module, _args, output: output + shared_values.pop())

    assert not BlockCache.create_verified(base_model, [base_model.h[0]]).blocks

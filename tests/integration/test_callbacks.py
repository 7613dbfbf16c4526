"""The `callbacks` of `sae.train` and `sae.sweep`, and the "validation" records of a run."""

import pytest
import torch

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS


def list_validation_records(history):
    return [record for record in history if record["event"] == "validation"]


def test_callbacks_receive_every_record(activations):
    records = []

    run = sae.train(activations, callbacks=[dict.clear, records.append], **FAST_TRAIN_KWARGS)

    assert records == run.history
    assert {record["event"] for record in records} >= {"train", "validation", "snapshot", "eval"}


def test_callbacks_of_sweep_receive_run_name(activations):
    records = []

    sweep = sae.sweep(activations, callbacks=[records.append], **FAST_TRAIN_KWARGS | {"l0": [2, 4]})

    for name, run in sweep.runs.items():
        expected = [record | {"run": name} for record in run.history]
        assert [record for record in records if record["run"] == name] == expected


def test_run_resumes_bit_identically_when_callback_raised(activations, tmp_path):
    def stop_at_step_10(record):
        if record["step"] == 10:
            raise RuntimeError("stopped by the callback")

    with pytest.raises(RuntimeError, match="stopped by the callback"):
        sae.train(activations, out=tmp_path, callbacks=[stop_at_step_10], **FAST_TRAIN_KWARGS)
    records = []
    resumed_run = sae.train(activations, out=tmp_path, resume=True, callbacks=[records.append], **FAST_TRAIN_KWARGS)

    assert records[0]["step"] == 11
    assert torch.equal(resumed_run.sae.w_dec, sae.train(activations, **FAST_TRAIN_KWARGS).sae.w_dec)


@pytest.mark.parametrize("callbacks", [print, [3], "print"])
def test_train_rejects_callbacks_that_are_not_list_of_functions(activations, callbacks):
    with pytest.raises(sae.UserError, match="list of functions"):
        sae.train(activations, callbacks=callbacks, **FAST_TRAIN_KWARGS)


@pytest.mark.parametrize("arch", ["l1", "batchtopk", "pursuit"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_last_validation_record_equals_evaluation(activations, arch, is_stream):
    # The offset and the massive dimension make raw units differ from those of training.
    rows = activations * torch.tensor([30.0] + [1.0] * 31) + 5
    data = iter(rows.split(1000)) if is_stream else rows

    run = sae.train(data, arch=arch, eval_rows=200, unshrink=False if arch == "l1" else None, **FAST_TRAIN_KWARGS)

    records = list_validation_records(run.history)
    assert len(records) == 10
    for name in records[-1].keys() - {"event", "step", "samples"}:
        assert records[-1][name] == pytest.approx(run.metrics[name], rel=1e-3), name

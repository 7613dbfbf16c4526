import pickle

import numpy as np
import pytest
import torch

from sae.errors import MAX_SUMMARY_LENGTH, UserError, summarize_error, translate_read_errors
from sae.utils.torch_pickle import load_torch_file


def test_user_error_joins_problem_and_remedy():
    assert str(UserError("The width is 3.", "Pass 4.")) == "The width is 3. Pass 4."
    assert str(UserError("The width is 3.")) == "The width is 3."


def test_user_error_keeps_fields_when_pickled():
    error = pickle.loads(pickle.dumps(UserError("Problem.", "Remedy.")))

    assert (error.problem, error.remedy, str(error)) == ("Problem.", "Remedy.", "Problem. Remedy.")


@pytest.mark.parametrize(
    "error, expected",
    [
        (UserError("Cannot read v1. final/x.npy.", "Pass another file."), "Cannot read v1. final/x.npy"),
        (KeyError("version"), "missing key 'version'"),
        (ValueError("First line.\nSecond line."), "First line"),
        (ValueError("x" * 1000), "x" * MAX_SUMMARY_LENGTH + " [truncated]"),
        (EOFError(), "EOFError"),
    ],
    ids=["user error", "key error", "multi-line", "long", "empty"],
)
def test_summarize_error_returns_one_line(error, expected):
    assert summarize_error(error) == expected


@pytest.mark.parametrize("name, load", [("objects.pt", load_torch_file), ("objects.npy", np.load)])
def test_translate_read_errors_omits_advice_to_enable_pickle(tmp_path, name, load):
    objects = np.array([None])
    torch.save(objects, tmp_path / "objects.pt")
    np.save(tmp_path / "objects.npy", objects)

    with pytest.raises(UserError) as error_info, translate_read_errors("Cannot read it", "Pass an array."):
        load(tmp_path / name)

    assert "pickled Python objects" in error_info.value.problem
    assert "weights_only" not in str(error_info.value)
    assert "allow_pickle" not in str(error_info.value)

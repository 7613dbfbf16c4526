"""The hidden activations of a toy model, as a dataset with ground-truth features."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae.data.dataset import Activations, Segment
from sae.data.ground_truth import GroundTruth
from sae.data.synthetic.toy_model import Toy, compute_sparse_inputs
from sae.utils.chunking import get_chunk_size
from sae.utils.tensor_io import compute_json_checksum, compute_tensor_checksum

ROW_COUNT = 2**22
EVAL_ROW_COUNT = 2**15
RANDOM_KEY = np.uint64(0x70F)


class ToyDataset(Activations):
    """No row is stored: each is a function of the model and its index."""

    def __init__(self, toy: Toy, name: str = "The toy model") -> None:
        super().__init__([Segment((ROW_COUNT, toy.dims), torch.float32)], name)
        self.toy = toy
        self.default_eval_rows = EVAL_ROW_COUNT
        # A feature's direction is the hidden activation when only that feature is active.
        directions = toy.W.T.relu() if toy.variant == "relu-hidden" else toy.W.T
        self.truth = GroundTruth(normalize(directions, dim=1).contiguous(), self._sample_strengths)

    def compute_fingerprint(self) -> str:
        tensor_checksums = [compute_tensor_checksum(self.toy.W), compute_tensor_checksum(self.toy.sparsity)]
        return compute_json_checksum([self.toy.variant, *tensor_checksums])

    def _read_into(self, indices: np.ndarray, out: Tensor) -> None:
        chunk_size = get_chunk_size(self.toy.b)
        for start in range(0, len(indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            out[chunk] = self.toy.hidden(self._sample_strengths(indices[chunk]))

    def _sample_strengths(self, indices: np.ndarray) -> Tensor:
        from sae.data.synthetic.sampler_numba import sample_uniform

        uniform = sample_uniform(RANDOM_KEY, np.ascontiguousarray(indices, np.int64), self.toy.features)
        return compute_sparse_inputs(torch.from_numpy(uniform), self.toy.sparsity)

"""Measure the CPU time and the recall of the approximate neighbor search that `--recycle` uses in large dictionaries.

    python scripts/neighbor_search.py [--latents 1048576 --width 64]
    python scripts/neighbor_search.py --sae RUN

Without `--sae`, the directions are random pairs with cosines from 0.3 to 1. They have no cluster structure for the
search to use. Recall, and the time of the exact search, are estimated from a sample of the latents.
"""

import argparse
import itertools
import time

import torch
from torch import Tensor
from torch.nn.functional import normalize

import sae
from sae.kernels import neighbor_search
from sae.kernels.similarity import find_topk_similar
from sae.training.recycling import CLUSTER_COSINE, DUPLICATE_COSINE, NEIGHBOR_COUNT

SAMPLE_SIZE = 2048
COSINE_BIN_EDGES = (CLUSTER_COSINE, 0.6, DUPLICATE_COSINE, 1.01)


def make_directions(latent_count: int, width: int) -> Tensor:
    first = normalize(torch.randn(latent_count // 2, width), dim=1)
    cosines = torch.empty(len(first), 1).uniform_(0.3, 1)
    second = cosines * first + (1 - cosines**2).sqrt() * normalize(torch.randn_like(first), dim=1)
    return torch.cat([first, second])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sae", help="Use this SAE's decoder.")
    parser.add_argument("--latents", type=int, default=2**16)
    parser.add_argument("--width", type=int, default=768)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if arguments.sae:
        directions = sae.load(arguments.sae).directions.detach().float()
    else:
        directions = make_directions(arguments.latents, arguments.width)
    directions = normalize(directions, dim=1)
    k = NEIGHBOR_COUNT + 1
    sample_indices = torch.randperm(len(directions))[:SAMPLE_SIZE]
    find_topk_similar(directions[:512], directions[:4096], k)  # Compiles the kernels.

    start_time = time.process_time()
    cosines, exact_indices = find_topk_similar(directions[sample_indices], directions, k)
    exact_seconds = (time.process_time() - start_time) * len(directions) / len(sample_indices)

    neighbor_search.MAX_EXACT_ROWS = 0
    start_time = time.process_time()
    neighbors = neighbor_search.find_neighbors(directions, k)
    seconds = time.process_time() - start_time

    print(f"{list(directions.shape)}: {seconds:.1f} CPU seconds; exact search about {exact_seconds:.0f}")
    is_found = (exact_indices[:, :, None] == neighbors.indices[sample_indices, None, :]).any(dim=2)
    is_other_latent = exact_indices != sample_indices[:, None]
    for lower, upper in itertools.pairwise(COSINE_BIN_EDGES):
        in_bin = is_other_latent & (cosines > lower) & (cosines <= upper)
        recall = is_found[in_bin].float().mean()
        print(f"cosine {lower} to {min(upper, 1)}: recall {recall:.3f} of {in_bin.sum()} pairs")


if __name__ == "__main__":
    main()

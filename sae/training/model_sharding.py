"""Sharding of an SAE's weight matrices by latent across ranks, and the reverse."""

import torch

from sae.errors import UserError
from sae.kernels.latent_shard import UNSHARDED, LatentShard
from sae.models import SAE, WEIGHT_MATRIX_NAMES
from sae.training.memory_estimate import get_available_bytes
from sae.utils.distributed import DistributedContext

GATHERED_MODEL_COPIES = 3
"""A gathered SAE returns to the device only if this many copies fit, since finalization and evaluation make some."""


def shard_model(model: SAE, distributed: DistributedContext) -> None:
    """Keep only this rank's rows of the weight matrices. All other tensors stay replicated."""
    if not distributed.is_distributed:
        return
    if model.latents < distributed.world_size:
        raise UserError(
            f"Cannot shard {model.latents} latents across {distributed.world_size} processes.",
            "Start fewer processes.",
        )
    model.shard = LatentShard(distributed, model.latents)
    for name, weight in _get_weight_matrices(model).items():
        weight.data = weight.data[model.get_weight_shard(name).local_slice].clone()


def gather_model(model: SAE) -> None:
    """Give every rank the unsharded SAE: on its device if there is enough memory, and otherwise on the CPU."""
    distributed = model.shard.distributed
    if not distributed.is_distributed:
        return
    model.cpu()
    for weight in _get_weight_matrices(model).values():
        shards = [distributed.broadcast(weight.data, rank) for rank in range(distributed.world_size)]
        weight.data = torch.cat([shard for shard in shards if shard is not None])
    model.shard = UNSHARDED

    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if GATHERED_MODEL_COPIES * model_bytes < get_available_bytes(distributed.device):
        model.to(distributed.device)


def is_sharded_key(key: str) -> bool:
    """Return whether a checkpoint key names a weight matrix or its optimizer state, as "mean.w_dec" does."""
    _, _, parameter_name = key.partition(".")
    return parameter_name in WEIGHT_MATRIX_NAMES


def _get_weight_matrices(model: SAE) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if name in WEIGHT_MATRIX_NAMES}

"""Distributed, resumable capture of a language model's activations into a cache.

Shard boundaries depend on the tokens alone. Every rank therefore runs the whole token pipeline, and runs the model
only for its shards: shard `i` belongs to rank `i % world_size`. The cache is identical for any world size. A resumed
capture repeats the token pipeline, and skips the model for the shards that exist. The manifest is written last.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from sae.config.schemas import CaptureConfig
from sae.data.cache import (
    CAPTURE_FILE,
    CacheWriter,
    get_rows_per_shard,
    is_cache_complete,
    open_cache,
    write_multi_site_manifest,
)
from sae.data.dataset import Activations
from sae.errors import UserError
from sae.lm.capture import ActivationCapture
from sae.lm.documents import TextSource
from sae.lm.token_decoder import get_tokenizer_json
from sae.lm.token_pipeline import SequenceBatch
from sae.origin import SiteOrigin
from sae.runs.background_writer import BackgroundWriter
from sae.runs.resume_signature import (
    NotResumableError,
    ResumeRecord,
    Signature,
    build_capture_signature,
    check_signature_matches,
    is_legacy_capture,
    read_resume_record,
    write_resume_record,
)
from sae.utils.console import ConsoleOutput, ProgressBar
from sae.utils.distributed import DistributedContext
from sae.utils.filesystem import PARTIAL_SUFFIX, list_directory, lock_output_directory


def run_capture(
    cache_directory: Path,
    config: CaptureConfig,
    resume: bool,
    distributed_context: DistributedContext,
    device: torch.device,
    console: ConsoleOutput,
) -> Activations:
    """Write or complete the cache in `cache_directory`, and open it. Every rank must call this."""
    signature = build_capture_signature(config)
    distributed_context.check_equal_across_ranks(signature, "Pass the same settings and text to every process.")

    with ExitStack() as exit_stack:
        with distributed_context.propagate_errors():
            if distributed_context.is_main_process:
                exit_stack.enter_context(_prepare_cache_directory(cache_directory, signature, resume))

        # All ranks follow the main process, so that they make the same collective calls.
        is_complete = distributed_context.all_gather_json(is_cache_complete(cache_directory))[0]
        if not is_complete:
            with distributed_context.propagate_errors():
                source = TextSource(config, legacy=is_legacy_capture(cache_directory / CAPTURE_FILE))
                if not (cache_directory / CAPTURE_FILE).exists():
                    raise UserError(
                        f"{cache_directory} is not visible to rank {distributed_context.rank}.",
                        "Set --out to a directory that all processes share.",
                    )
                capture = ActivationCapture(config, device, source)
            _write_cache(cache_directory, capture, source, distributed_context, console)

    dataset = open_cache(cache_directory)
    if config.tokens and len(dataset) < config.tokens:
        console.warn(f"The text ended after {len(dataset):,} of the {config.tokens:,} requested tokens.")
    console.info(f"Cached {len(dataset):,} rows of width {dataset.layout} in {cache_directory}.")
    return dataset


def write_recorded_activations(
    cache_directory: Path, batches: Iterable[Tensor], site: str, dtype: str | None, console: ConsoleOutput
) -> Activations:
    """Write `[rows, width]` batches from `sae.record` to a new cache without token ids, and open it."""
    writer = CacheWriter(cache_directory, dtype=dtype)
    with lock_output_directory(cache_directory), console.progress_bar("Capturing", None) as progress_bar:
        for activations in batches:
            writer.add_batch({"activations": activations})
            progress_bar.advance(len(activations))
        writer.finalize(SiteOrigin(site=site, tokens=False))
    return open_cache(cache_directory)


@contextmanager
def _prepare_cache_directory(cache_directory: Path, signature: Signature, resume: bool) -> Iterator[None]:
    """Lock the directory, and record `signature` in it, or check it against that of the capture being resumed."""
    record_path = cache_directory / CAPTURE_FILE
    with lock_output_directory(cache_directory, resume):
        stored_record = read_resume_record(record_path)
        stored_files = list_directory(cache_directory) - {CAPTURE_FILE, CAPTURE_FILE + PARTIAL_SUFFIX}
        if not stored_files:
            write_resume_record(record_path, ResumeRecord(signature))
        elif stored_record is None:
            raise NotResumableError(cache_directory, CAPTURE_FILE)
        else:
            check_signature_matches(cache_directory, stored_record, signature)

        try:
            yield
        finally:
            # If the capture failed before its first shard, let the user pass the same directory again.
            if list_directory(cache_directory) == {CAPTURE_FILE}:
                record_path.unlink()


def _write_cache(
    cache_directory: Path,
    capture: ActivationCapture,
    source: TextSource,
    distributed_context: DistributedContext,
    console: ConsoleOutput,
) -> None:
    """Write this rank's missing shards. The main process then writes the manifests."""
    writers = _create_writers(cache_directory, capture)
    batches = capture.token_pipeline.iterate_batches(source, max_rows=capture.config.tokens)
    # Every site has the shard boundaries of the widest one.
    shards = _group_into_shards(batches, get_rows_per_shard(max(capture.widths)))

    with (
        batches,
        BackgroundWriter() as background_writer,
        console.progress_bar("Capturing", capture.config.tokens) as progress_bar,
    ):
        for shard_index, shard_batches in enumerate(shards):
            owner_rank = shard_index % distributed_context.world_size
            if owner_rank == 0:
                # One barrier per round of shards keeps the ranks in step, and detects a failed rank.
                distributed_context.barrier()
            missing_sites = []
            if owner_rank == distributed_context.rank:
                missing_sites = _find_missing_sites(writers, shard_index, shard_batches)
            _write_shard(capture, shard_batches, writers, missing_sites, background_writer, progress_bar)

    distributed_context.barrier()
    with distributed_context.propagate_errors():
        if distributed_context.is_main_process:
            _write_manifests(cache_directory, capture, writers)


def _create_writers(cache_directory: Path, capture: ActivationCapture) -> list[CacheWriter]:
    """Return one writer per site. With several sites, each has a subdirectory."""
    sites = capture.config.sites
    dtype = capture.config.dtype
    model_fingerprint = capture.compute_fingerprint()
    if len(sites) == 1:
        return [CacheWriter(cache_directory, model_fingerprint, dtype)]
    return [CacheWriter(cache_directory / _get_subdirectory_name(site), model_fingerprint, dtype) for site in sites]


def _get_subdirectory_name(site: str) -> str:
    return site.replace(":", "-")  # Windows does not allow a colon in a file name.


def _group_into_shards(batches: Iterable[SequenceBatch], min_rows: int) -> Iterator[list[SequenceBatch]]:
    """Yield the batches of each shard. A shard ends with the batch that brings it to `min_rows` rows."""
    shard_batches = []
    row_count = 0
    for batch in batches:
        shard_batches.append(batch)
        row_count += batch.row_count
        if row_count >= min_rows:
            yield shard_batches
            shard_batches = []
            row_count = 0
    if shard_batches:
        yield shard_batches


def _find_missing_sites(
    writers: Sequence[CacheWriter], shard_index: int, shard_batches: Sequence[SequenceBatch]
) -> list[int]:
    """Return the indices of the sites whose shard `shard_index` does not exist. Existing shards are validated."""
    token_ids = torch.cat([batch.get_token_ids() for batch in shard_batches])
    return [site_index for site_index, writer in enumerate(writers) if not writer.has_shard(shard_index, token_ids)]


def _write_shard(
    capture: ActivationCapture,
    shard_batches: Sequence[SequenceBatch],
    writers: Sequence[CacheWriter],
    missing_sites: Sequence[int],
    background_writer: BackgroundWriter,
    progress_bar: ProgressBar,
) -> None:
    """Write the next shard of each site in `missing_sites`, and advance the other writers past theirs."""
    for batch in shard_batches:
        if missing_sites:
            columns_by_site = capture.capture_batch(batch)
            for site_index in missing_sites:
                background_writer.add_batch(writers[site_index], columns_by_site[site_index])
        progress_bar.advance(batch.row_count)
    for site_index, writer in enumerate(writers):
        background_writer.submit(writer.flush if site_index in missing_sites else writer.skip_shard)


def _write_manifests(cache_directory: Path, capture: ActivationCapture, writers: Sequence[CacheWriter]) -> None:
    config = capture.config
    tokenizer_json = get_tokenizer_json(capture.tokenizer)
    for site, writer in zip(config.sites, writers, strict=True):
        writer.finalize(capture.get_site_origin(site), tokenizer_json)
    if len(config.sites) > 1:
        input_names = [_get_subdirectory_name(site) for site in config.site]
        target_names = [_get_subdirectory_name(site) for site in config.target_site or ()]
        write_multi_site_manifest(cache_directory, input_names, target_names)

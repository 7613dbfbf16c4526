"""The rows of the wide benchmark: each job with its inputs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from wide import lm_jobs, sae_jobs, training_jobs
from wide.inputs import Shape
from wide.results import Cost, JobResult

Measurement = Callable[[], JobResult]

SUITES = ("smoke", "default", "full")
"""`smoke` runs each job once on a tiny input. `full` adds the slowest measurements to `default`."""
ARCHITECTURES = ("l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated", "pursuit")
SMOKE = Shape(24, 96, 3, 8192)
TINY = Shape(64, 256, 4, 100_000)
SMALL = Shape(48, 400, 5, 76_800)
MEDIUM = Shape(224, 2600, 18, 61_440)
TYPICAL = Shape(768, 12_288, 40, 4096)
WIDE = Shape(4096, 8192, 256, 300)
MANY_LATENTS = Shape(200, 131_072, 16, 300)
LAYERS = Shape(144, 1400, 12, 40_960)
FULL_FORWARD_SHAPES = (
    TYPICAL._replace(row_count=100),
    Shape(1600, 20_000, 100, 10),
    WIDE._replace(row_count=1),
    MANY_LATENTS._replace(row_count=1),
    MANY_LATENTS,
)
FULL_TRAINING_SHAPES = (Shape(640, 10_000, 48, 51_200), Shape(4096, 2048, 256, 25_600), Shape(96, 131_072, 8, 25_600))

LAYER_JOBS = {"per-site": None, "per-layer": "per-layer", "cross-layer": "cross-layer"}
"""The value of `transcoders` for each job that trains several layers."""
JOBS_WITHOUT_COMMAND = ("forward", "encode", "load", "attribution")
ARGUMENT_TEMPLATES = {
    "train": "{1}, {0}",
    "baseline": "{1}, {0}",
    "forward": "{1}, {0}",
    "kl-tokens": "{0} × 127 tokens",
    "load": "{1} file, {0}",
    "stream": "{0} × 127 tokens, {1:,} latents, L0 {2}",
    "cache": "{0} × 127 tokens",
    "int8": "cache, {0} × 127 tokens",
    "downstream": "{0} × 127 tokens",
    "attribution": "{0} tokens",
    "circuits": "{0} × {1} tokens",
    "toy": "{0} × {1}",
}
"""How a row's name shows the arguments of its job, where that is not just a shape."""

measure_baseline = partial(training_jobs.measure_training, baseline=True)


@dataclass(frozen=True)
class Case:
    job: str
    name: str
    """Identifies the row in a results file."""
    measure: Measurement
    is_large: bool
    """Large inputs run last, because the fixed costs of `sae` matter least on them."""


def list_cases(suite: str) -> list[Case]:
    """Return the rows of `suite`, in the order of the tables."""
    if suite == "smoke":
        return list(_iterate_smoke_cases())
    cases = [*_iterate_default_cases(), *(_iterate_full_cases() if suite == "full" else [])]
    job_names = [case.job for case in cases]
    return sorted(cases, key=lambda case: job_names.index(case.job))


def iterate_growth_cases() -> Iterator[tuple[str, Callable[[], Cost], Callable[[], Cost]]]:
    """Yield a label, a measurement of `sae`, and the same measurement with one size multiplied by ten."""
    base_shape = Shape(160, 1500, 12, 20_480)
    more_rows = base_shape._replace(row_count=10 * base_shape.row_count)
    more_latents = base_shape._replace(latent_count=10 * base_shape.latent_count)
    data_jobs = {
        "forward": partial(_measure_function_cost, sae_jobs.measure_inference),
        "train": training_jobs.measure_fixed_length_training,
        "eval": partial(_measure_function_cost, sae_jobs.measure_evaluation),
        "report": partial(_measure_function_cost, sae_jobs.measure_report),
    }
    measure_export = partial(_measure_function_cost, sae_jobs.measure_export)
    measure_caching = partial(_measure_function_cost, lm_jobs.measure_caching)
    measure_toy = partial(_measure_function_cost, sae_jobs.measure_toy_training)
    for name, measure in data_jobs.items():
        yield f"{name}, rows", partial(measure, base_shape), partial(measure, more_rows)
    for name, measure in (data_jobs | {"export": measure_export}).items():
        yield f"{name}, latents", partial(measure, base_shape), partial(measure, more_latents)
    yield "cache, tokens", partial(measure_caching, 32), partial(measure_caching, 320)
    yield "toy, features", partial(measure_toy, 20, 10), partial(measure_toy, 200, 10)


def _iterate_smoke_cases() -> Iterator[Case]:
    for job, measure, arguments in _list_small_jobs(SMOKE, SMOKE):
        yield _create_case(job, measure, *arguments, has_command=job not in JOBS_WITHOUT_COMMAND)


def _iterate_default_cases() -> Iterator[Case]:
    for job, measure, arguments in _list_small_jobs(TINY, SMALL):
        yield _create_case(job, measure, *arguments, has_command=job not in JOBS_WITHOUT_COMMAND)
    for arch in ARCHITECTURES[1:]:
        yield _create_case("train", training_jobs.measure_training, TINY, arch)
    for arch in ("l1", "topk"):
        yield _create_case("forward", sae_jobs.measure_inference, TINY._replace(row_count=100), arch)
    yield _create_case("forward", sae_jobs.measure_inference, TINY, "topk")
    for export_format in ("sae", "saelens"):
        yield _create_case("load", sae_jobs.measure_loading, WIDE._replace(row_count=1), export_format)
    yield _create_case("export", sae_jobs.measure_export, WIDE._replace(row_count=1))
    yield _create_case("train", training_jobs.measure_training, Shape(1280, 1100, 80, 30_720), "topk")

    create_large_case = partial(_create_case, is_large=True)
    for arch in ("l1", "topk"):
        for shape in (TYPICAL._replace(row_count=1), TYPICAL):
            yield create_large_case("forward", sae_jobs.measure_inference, shape, arch)
    yield create_large_case("forward", sae_jobs.measure_inference, WIDE, "topk")
    yield create_large_case("encode", sae_jobs.measure_encoding, MEDIUM._replace(row_count=10_000))
    yield create_large_case("eval", sae_jobs.measure_evaluation, TYPICAL._replace(row_count=8192))
    yield create_large_case("report", sae_jobs.measure_report, MEDIUM)
    yield create_large_case("train", training_jobs.measure_training, MEDIUM, "l1", has_command=True)
    for job, kind in LAYER_JOBS.items():
        yield create_large_case(job, partial(training_jobs.measure_layers, transcoders=kind), LAYERS)
    yield create_large_case("baseline", measure_baseline, LAYERS, "l1")
    yield create_large_case("kl-tokens", lm_jobs.measure_kl_fine_tuning, 8)
    yield create_large_case("stream", lm_jobs.measure_streaming, 64, 1536, 24)
    yield create_large_case("cache", lm_jobs.measure_caching, 96)
    yield create_large_case("int8", partial(lm_jobs.measure_caching, dtype="int8"), 96)
    yield create_large_case("downstream", lm_jobs.measure_downstream_loss, 6)
    yield create_large_case("attribution", lm_jobs.measure_attribution, 120)
    yield create_large_case("toy", sae_jobs.measure_toy_training, 60, 12)


def _iterate_full_cases() -> Iterator[Case]:
    create_large_case = partial(_create_case, is_large=True)
    for shape, arch in itertools.product(FULL_FORWARD_SHAPES, ("l1", "topk")):
        yield create_large_case("forward", sae_jobs.measure_inference, shape, arch)
    yield create_large_case("forward", sae_jobs.measure_inference, WIDE, "l1")
    for arch in ("jumprelu", "gated"):
        yield create_large_case("forward", sae_jobs.measure_inference, MEDIUM._replace(row_count=10_000), arch)
    for arch in ARCHITECTURES[1:]:
        yield create_large_case("train", training_jobs.measure_training, MEDIUM, arch)
    for shape, arch in itertools.product(FULL_TRAINING_SHAPES, ("l1", "topk")):
        yield create_large_case("train", training_jobs.measure_training, shape, arch)
    yield create_large_case("sweep", training_jobs.measure_sweep, MEDIUM, has_command=True)
    for shape in (TYPICAL._replace(row_count=32_768), WIDE, MANY_LATENTS):
        yield create_large_case("eval", sae_jobs.measure_evaluation, shape, has_command=True)
    yield create_large_case("report", sae_jobs.measure_report, MANY_LATENTS, has_command=True)
    yield create_large_case("cache", lm_jobs.measure_caching, 256, has_command=True)
    yield create_large_case("toy", sae_jobs.measure_toy_training, 200, 40, has_command=True)
    yield create_large_case("circuits", lm_jobs.measure_circuits, 6, 40, has_command=True)


def _list_small_jobs(shape: Shape, multi_model_shape: Shape) -> list[tuple[str, Callable[..., JobResult], tuple]]:
    """Return the name, the function and the arguments of one small measurement of each job."""
    single_row_shape = shape._replace(row_count=1)
    return [
        ("train", training_jobs.measure_training, (shape, "l1")),
        ("sweep", training_jobs.measure_sweep, (multi_model_shape,)),
        *(
            (job, partial(training_jobs.measure_layers, transcoders=kind), (multi_model_shape,))
            for job, kind in LAYER_JOBS.items()
        ),
        ("baseline", measure_baseline, (multi_model_shape, "topk")),
        ("stream", lm_jobs.measure_streaming, (16, 512, 8)),
        ("forward", sae_jobs.measure_inference, (shape, "l1")),
        ("encode", sae_jobs.measure_encoding, (shape,)),
        ("eval", sae_jobs.measure_evaluation, (shape,)),
        ("load", sae_jobs.measure_loading, (single_row_shape, "sae")),
        ("export", sae_jobs.measure_export, (single_row_shape,)),
        ("report", sae_jobs.measure_report, (shape,)),
        ("cache", lm_jobs.measure_caching, (8,)),
        ("int8", partial(lm_jobs.measure_caching, dtype="int8"), (8,)),
        ("downstream", lm_jobs.measure_downstream_loss, (1,)),
        ("kl-tokens", lm_jobs.measure_kl_fine_tuning, (2,)),
        ("attribution", lm_jobs.measure_attribution, (12,)),
        ("circuits", lm_jobs.measure_circuits, (1, 10)),
        ("toy", sae_jobs.measure_toy_training, (5, 2)),
    ]


def _create_case(
    job: str, measure: Callable[..., JobResult], *arguments: object, has_command: bool = False, is_large: bool = False
) -> Case:
    name = f"`{job}` {ARGUMENT_TEMPLATES.get(job, '{0}').format(*arguments)}"
    options = {"include_command": True} if has_command else {}
    return Case(job, name, partial(measure, *arguments, **options), is_large)


def _measure_function_cost(measure: Callable[..., JobResult], *arguments: object) -> Cost:
    return measure(*arguments).function.cost

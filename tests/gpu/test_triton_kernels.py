"""Each Triton kernel against the reference in float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from sae.codes import Codes
from sae.data.normalizer import Normalizer
from sae.kernels import gpu, reference
from sae.kernels.counters import ControllerParameters, StepCounters
from sae.kernels.gpu import bitmask, encoder, latent_order, topk_selection
from sae.kernels.optimizer import Adam, FactoredGradient, RowwiseRMSprop
from tests.gpu import DEVICE, INTERPRETED
from tests.helpers import fake_cuda
from tests.helpers.factories import make_ragged_codes, make_random_sae
from tests.helpers.kernels import make_factored_gradient

pytestmark = pytest.mark.triton

SHAPES = [(1, 1, 1), (7, 33, 129), (9, 300, 31), (3, 16, 1100)] + [(1030, 768, 5000)] * (not INTERPRETED)
DTYPES = [torch.float32, torch.bfloat16]
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False, "check_device": False}
property_settings = settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])


def make_training_backend():
    return gpu.TritonTrainingBackend(torch.device(DEVICE))


def convert_all(destination, *parts):
    """Tensors and codes on a device, or with their floats in another type."""

    def convert(part):
        if isinstance(part, Codes):
            return Codes(*map(convert, (part.offsets, part.indices, part.values)), part.shape)
        return part.detach().to(destination) if part.is_floating_point() or destination == DEVICE else part

    return [convert(part) for part in parts]


def assert_same_codes(actual, expected):
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert actual.indices.tolist() == expected.indices.tolist()
    assert_close(actual.values, expected.values, equal_nan=True, **TOLERANCES)


def make_encoder_inputs(rows, width, latents, bias):
    model = make_random_sae(width, latents, bias)
    return convert_all(DEVICE, torch.randn(rows, width), model.w_enc, model.b_enc, torch.rand(latents) - 0.5)


@pytest.mark.parametrize("width, dtype", [(1, torch.float32), (33, torch.float16), (300, torch.bfloat16)])
def test_normalize_batch_matches_reference(width, dtype):
    rows = 3 * torch.randn(100, width) + 5
    normalizer = Normalizer(rows, "The data", torch.device(DEVICE))
    batch = rows[:7].to(DEVICE, dtype)
    batch[[1, 4]] *= 100
    batch[2, -1] = torch.nan
    batch[5, 0] = torch.inf
    outlier_count = torch.tensor(10, device=DEVICE)

    actual = make_training_backend().normalize_batch(batch, normalizer, outlier_count)

    assert_close(actual.x, normalizer.normalize_and_clip(batch[[0, 1, 3, 4, 6]])[0])
    assert torch.equal(actual.compute_x, actual.x.bfloat16())
    assert actual.outlier_mask.tolist() == [False, True, False, True, False]
    assert outlier_count == 12


def make_exact_encoder_inputs(rows, width, latents, bias, dtype=torch.bfloat16):
    """Small integers and halves, whose sums are exact in any order. Every backend then rounds them alike."""
    x = torch.randint(-2, 3, (rows, width)).to(dtype)
    weight = torch.randint(-2, 3, (latents, width)).to(dtype)
    biases = (torch.randint(-2, 3, (latents,)) + round(bias * 2 * width**0.5)).to(dtype).float()
    return convert_all(DEVICE, x, weight, biases, torch.randint(-2, 3, (latents,)) / 2)


@pytest.mark.parametrize("shape", [*SHAPES, (1, 3, 8300), (33, 64, 32)])
@pytest.mark.parametrize("bias", [-100.0, -1.5, 100.0])
def test_select_threshold_matches_reference(shape, bias):
    inputs = make_exact_encoder_inputs(*shape, bias)
    assert_same_codes(make_training_backend().select_threshold(*inputs), reference.select_threshold(*inputs))


def test_encoder_covers_every_tile_when_rows_span_several_bands(monkeypatch):
    monkeypatch.setattr(encoder, "ROW_TILES_PER_BAND", type(encoder.GROUP_SIZE)(2))
    x, weight, bias, _ = make_exact_encoder_inputs(300, 5, 260, 0.0)

    pre_activations, _ = encoder.encode_with_group_maxima(x, weight, bias)

    assert torch.equal(pre_activations[:, :260], reference.compute_pre_activations(x, weight, bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [0, 9])
def test_inference_with_16_bit_weights_joins_chunks(rows, dtype, monkeypatch):
    monkeypatch.setattr("sae.kernels.gpu.backend._get_chunk_size", lambda weight: 4)
    x, weight, bias, threshold = make_exact_encoder_inputs(rows, 33, 129, -1.0, dtype)
    backend = gpu.TritonInferenceBackend()
    pre_activations = reference.compute_pre_activations(x, weight, bias)

    threshold_codes = backend.select_threshold(x, weight, bias, threshold)
    topk_codes = backend.select_topk(x, weight, bias, 3)

    assert_same_codes(threshold_codes, reference.select_threshold(x, weight, bias, threshold))
    assert topk_codes.offsets.tolist() == list(range(0, 3 * rows + 1, 3))
    assert torch.equal(topk_codes.indices.view(rows, 3), compute_expected_topk(pre_activations, 3))


@pytest.mark.parametrize("shape", [*SHAPES, (0, 4, 4)])
@pytest.mark.parametrize("bias", [-100.0, -1.5, 1.0])
def test_inference_select_threshold_matches_float32(shape, bias):
    inputs = make_encoder_inputs(*shape, bias)
    exact = reference.compute_pre_activations(*convert_all(torch.float64, *inputs[:3]))
    actual = gpu.TritonInferenceBackend().select_threshold(*inputs).to_dense()
    is_unambiguous = (exact - inputs[3]).abs() > 1e-5
    assert_close(actual[is_unambiguous], (exact * (exact > inputs[3]))[is_unambiguous], **TOLERANCES)


@property_settings
@given(width=st.integers(1, 600), scale=st.sampled_from([0, 1e-30, 1e-9, 1, 1e9, 1e25]), aligned=st.booleans())
def test_prefilter_keeps_values_just_above_threshold(width, scale, aligned):
    torch.manual_seed(width)
    x = torch.randn(1, width)
    weight = (x.sign() if aligned else torch.randn(16, width)) * 10 ** (6 * torch.rand(16, 1) - 3)
    x = (x.sign() if aligned else x) * scale
    margin = 1e-5 * x.double().norm() * weight.double().norm(dim=1) + 1e-37
    threshold = (weight.double() @ x[0].double() - margin).float()
    inputs = convert_all(DEVICE, x, weight, torch.zeros(16), threshold)
    assert len(gpu.TritonInferenceBackend().select_threshold(*inputs).indices) == 16


@pytest.mark.parametrize(
    "make_backend, dtype", [(make_training_backend, torch.bfloat16), (gpu.TritonInferenceBackend, torch.float32)]
)
def test_select_threshold_confines_nan_to_its_row_or_latent(make_backend, dtype):
    x, weight, bias, threshold = make_exact_encoder_inputs(10, 40, 50, -1.0, dtype)
    x[3, 5] = weight[7, 2] = torch.nan
    assert_same_codes(
        make_backend().select_threshold(x, weight, bias, threshold),
        reference.select_threshold(x, weight, bias, threshold),
    )


def test_fixed_capacity_disables_step_only_on_overflow():
    backend = make_training_backend()
    inputs = make_exact_encoder_inputs(7, 33, 129, -1.0)
    expected = reference.select_threshold(*inputs)
    length = len(expected.indices)
    for padding in (0, 70):
        with backend.use_fixed_capacity(length + padding):
            codes = backend.select_threshold(*inputs)
            assert_close(
                backend.sum_by_latent(codes.with_values(codes.values + 1)),
                expected.indices.bincount(minlength=129) + expected.sum_by_latent(),
                **TOLERANCES,
            )
        assert_same_codes(codes.filter(codes.valid_mask), expected)
        assert codes.sum_valid(codes.values + 1).item() == pytest.approx(expected.values.sum().item() + length)
        assert backend.step_enabled
    for capacity in (length - 1, length):
        with backend.use_fixed_capacity(capacity):
            assert not backend.select_threshold(*inputs).offsets.any()
        assert not backend.step_enabled


@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 33, 129), (2, 600, 31)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_coordinate_descent_matches_reference(shape, dtype):
    x, weight, _, _ = make_encoder_inputs(*shape, 0.0)
    slots = gpu.TritonInferenceBackend().select_pursuit_candidates(x.to(dtype), weight.to(dtype), min(5, len(weight)))
    slots = torch.cat([slots, slots.flip(1)], 1)
    threshold = x.new_tensor(0.2)
    results = [(x.new_zeros(slots.shape), x.clone()) for _ in range(2)]
    for backend, (values, residual) in zip((make_training_backend(), reference), results, strict=True):
        backend.run_coordinate_descent(slots, values, weight.to(dtype), residual, threshold)
    assert_close(*results, **TOLERANCES)
    assert values.any() == (slots >= 0).any()


def compute_expected_topk(pre_activations, k):
    ranked = pre_activations.float().nan_to_num(torch.inf, torch.inf, -torch.inf)
    return ranked.sort(descending=True, stable=True).indices[:, :k].sort().values


@pytest.mark.parametrize("latents, k", [(1, 1), (33, 1), (129, 129), (1100, 7), (1100, 35), (3000, 70), (66_000, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_topk_indices_match_stable_sort(latents, k, dtype):
    rows = torch.randn(3, latents)
    rows[1] = -rows[1].abs()
    rows[2] = torch.arange(latents) / 7  # all negative; the winners side by side at the end
    pre_activations = rows.to(DEVICE, dtype)
    assert torch.equal(topk_selection.get_topk_indices(pre_activations, k), compute_expected_topk(pre_activations, k))


@property_settings
@given(
    latents=st.integers(1, 700), fraction=st.floats(0, 1), value_count=st.integers(1, 7), dtype=st.sampled_from(DTYPES)
)
def test_topk_indices_match_stable_sort_when_values_tie_or_are_not_finite(latents, fraction, value_count, dtype):
    torch.manual_seed(latents)
    values = torch.tensor([-torch.inf, -2.5, 0, 1e-30, 3, torch.nan, torch.inf])[:value_count]
    pre_activations = values[torch.randint(value_count, (2, latents))].to(DEVICE, dtype)
    k = max(1, int(latents * fraction**4))
    assert torch.equal(topk_selection.get_topk_indices(pre_activations, k), compute_expected_topk(pre_activations, k))


def test_inference_select_topk_matches_float64():
    x, weight, bias, _ = make_encoder_inputs(5, 33, 300, 0.0)
    expected = reference.select_topk(*convert_all(torch.float64, x, weight, bias), 4)
    assert_same_codes(gpu.TritonInferenceBackend().select_topk(x, weight, bias, 4), expected)


@pytest.mark.parametrize("shape, k", [(SHAPES[0], 1), (SHAPES[1], 129), (SHAPES[2], 4), (SHAPES[-1], 7)])
@pytest.mark.parametrize("bias", [-100.0, 0.0])
def test_select_topk_matches_stable_sort(shape, k, bias):
    x, weight, bias, _ = make_exact_encoder_inputs(*shape, bias)
    weight[-1, 0] = torch.nan
    pre_activations = reference.compute_pre_activations(x, weight, bias)
    indices = compute_expected_topk(pre_activations, k)

    actual = make_training_backend().select_topk(x, weight, bias, k)

    assert_same_codes(actual, Codes.from_fixed_k(indices, pre_activations.gather(1, indices), len(weight)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_matches_reference(shape, dtype):
    rows, width, latents = shape
    model = make_random_sae(width, latents)
    target = torch.randn(width, rows).T
    inputs = convert_all(DEVICE, make_ragged_codes(rows, latents), model.w_dec.to(dtype), model.b_dec, target)
    exact = convert_all(torch.float64, *inputs)
    assert_close(gpu.TritonInferenceBackend().decode(*inputs[:3]), reference.decode(*exact[:3]), **TOLERANCES)
    actual = make_training_backend().compute_residual(*inputs)
    expected = reference.compute_residual(*exact)
    assert_close(actual._replace(output_gradient=None), expected._replace(output_gradient=None), **TOLERANCES)
    assert_close(actual.output_gradient, expected.output_gradient.to(dtype))


@pytest.mark.parametrize("shape", [(7, 33, 21), (9, 300, 5), (3, 5000, 2), (200, 5, 3), *SHAPES[4:]])
@pytest.mark.parametrize("unit_norm, compute_dtype", [(False, None), (True, torch.bfloat16)])
@pytest.mark.parametrize("optimizer_class, betas", [(Adam, (0.9, 0.999)), (RowwiseRMSprop, (0.9, 0.99))])
def test_update_matrix_matches_reference(shape, unit_norm, compute_dtype, optimizer_class, betas):
    """With 200 rows, each latent's nonzeros span several chunks."""
    rows, width, latents = shape
    weight, codes = convert_all(DEVICE, make_random_sae(width, latents).w_dec, make_ragged_codes(rows, latents))
    backend = make_training_backend()
    actual = optimizer_class(weight.clone(), compute_dtype, betas)
    expected = optimizer_class(weight.double(), None, betas)
    for step_codes in (codes, codes.filter(codes.indices != 0), codes):
        source = torch.randn(rows, width).to(DEVICE, compute_dtype)
        exact_gradient = make_factored_gradient(*convert_all(torch.float64, step_codes, source))
        backend.apply_factored_gradient(actual, make_factored_gradient(step_codes, source), 1e-3, unit_norm)
        reference.apply_factored_gradient(expected, exact_gradient, 1e-3, unit_norm)
        assert_close(actual.compute_weight.float(), actual.weight, rtol=2**-8, atol=0)
        for optimizer in (actual, expected):
            optimizer.reset_rows(torch.tensor([1]))

    assert torch.dist(actual.weight, expected.weight) <= 1e-2 * torch.dist(weight, expected.weight)
    for key, expected_state in expected.state_dict().items():
        tolerance = 1e-2 if actual.state_dict()[key].dtype == torch.bfloat16 else 1e-4
        assert torch.dist(actual.state_dict()[key], expected_state) <= tolerance * expected_state.norm(), key
    assert_close(backend.sum_by_latent(codes), codes.sum_by_latent(), **TOLERANCES)


def test_rowwise_update_leaves_inactive_latent_unchanged():
    (codes,) = convert_all(DEVICE, make_ragged_codes(5, 3))
    initial_weight = 3 * torch.randn(3, 4, device=DEVICE)
    optimizer = RowwiseRMSprop(initial_weight.clone())
    gradient = make_factored_gradient(codes.filter(codes.indices != 1), torch.randn(5, 4, device=DEVICE))

    make_training_backend().apply_factored_gradient(optimizer, gradient, 0.1, unit_norm=True)

    assert (optimizer.weight == initial_weight).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("counts", [(64, 64, 64), (0, 128, 0, 1), (63, 65, 129, 0), (1, 190, 1), (0, 0)])
def test_update_matrix_sums_gradient_at_chunk_boundaries(counts):
    dense = torch.rand(190, len(counts)).add(1) * (torch.arange(190)[:, None] < torch.tensor(counts))
    zeros = torch.zeros(len(counts))
    codes, source = convert_all(
        DEVICE, reference.select_threshold(dense, torch.eye(len(counts)), zeros, zeros), torch.randn(190, 4)
    )
    adam = Adam(torch.zeros(len(counts), 4, device=DEVICE))
    make_training_backend().apply_factored_gradient(adam, make_factored_gradient(codes, source), 1e-3, False)
    assert_close(10 * adam.exp_avg, dense.T @ source.cpu(), **TOLERANCES)


def test_update_matrix_adds_all_gradient_terms():
    (codes,) = convert_all(DEVICE, make_ragged_codes(100, 4))
    sources = torch.randn(3, 100, 5, device=DEVICE)
    pairs = [(codes.values * (codes.indices <= n), source) for n, source in enumerate(sources)]
    total = FactoredGradient(codes, pairs, sources[0, :4])
    adams = [Adam(torch.ones_like(sources[0, :4])) for _ in range(2)]
    for backend, adam in zip((make_training_backend(), reference), adams, strict=True):
        backend.apply_factored_gradient(adam, total, 1e-3, False)
    assert_close(*map(vars, adams), **TOLERANCES)


@pytest.mark.parametrize("rows, latents, rows_per_bucket", [(1, 1, 4096), (150, 3, 4096), (9, 5000, 4096), (23, 7, 5)])
def test_sort_by_latent_matches_stable_sort(rows, latents, rows_per_bucket, monkeypatch):
    monkeypatch.setattr(latent_order, "ROWS_PER_BUCKET", rows_per_bucket)
    indices = torch.randint(latents, (rows, 3)).sort().values  # with duplicates, as in the padding of pursuit
    (codes,) = convert_all(DEVICE, Codes.from_fixed_k(indices, torch.ones(rows, 3), latents))
    bucket_sizes = torch.zeros(latent_order.count_buckets(codes), dtype=torch.int32, device=DEVICE)
    if INTERPRETED:
        fake_cuda.reverse_program_order(monkeypatch)

    order = latent_order.sort_by_latent(codes, bucket_sizes)

    expected_latents, expected_permutation = codes.indices.sort(stable=True)
    assert order.latents.tolist() == expected_latents.tolist()
    assert order.permutation.tolist() == expected_permutation.tolist()
    assert order.rows.tolist() == codes.rows[expected_permutation].tolist()
    assert order.offsets.diff().tolist() == codes.indices.bincount(minlength=latents).tolist()
    assert not bucket_sizes.any()


@pytest.mark.parametrize("rows, latents", [(1, 1), (200, 7)])
def test_update_counters_matches_reference(rows, latents):
    (codes,) = convert_all(DEVICE, make_ragged_codes(rows, latents))
    codes = codes.with_values(codes.values * (codes.indices % 3 != 1))
    tensors = [*torch.rand(2), *torch.rand(3, latents), torch.arange(latents), torch.arange(latents) % 2 == 0]
    actual, expected = (StepCounters(*(tensor.to(DEVICE, copy=True) for tensor in tensors)) for _ in range(2))
    squared_errors = torch.rand(rows, device=DEVICE)

    firing_counts = make_training_backend().update_counters(actual, codes, squared_errors)

    assert torch.equal(firing_counts, reference.update_counters(expected, codes, squared_errors))
    assert_close(actual, expected)


@pytest.mark.parametrize("firing_count, integral", [(0, -8.99), (3, 0.5), (1000, 5.99)])
def test_update_controller_matches_reference(firing_count, integral):
    arguments = (torch.full((5000,), float(firing_count), device=DEVICE), 400, ControllerParameters(32, 0.2, 1, -9, 6))
    actual = torch.tensor([0.1, integral], device=DEVICE)
    expected = actual.clone()

    make_training_backend().update_controller(*actual, *arguments)

    reference.update_controller(*expected, *arguments)
    assert_close(actual, expected)


@pytest.mark.parametrize("size", [1, 700])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0)])
def test_update_vector_matches_reference(size, betas):
    weight = torch.randn(size, device=DEVICE)
    actual = Adam(weight.clone(), betas=betas, lr_scale=2.5)
    expected = Adam(weight.double(), betas=betas, lr_scale=2.5)
    for gradient in torch.randn(3, size, device=DEVICE):
        make_training_backend().apply_dense_gradient(actual, gradient, 0.1)
        reference.apply_dense_gradient(expected, gradient.double(), 0.1)
    assert_close(vars(actual), vars(expected), **TOLERANCES)


@pytest.fixture
def make_huge_tensor(monkeypatch):
    """Makes tensors of over 2^31 elements whose last 8 rows are given. Untouched pages take no memory on a CPU."""
    if INTERPRETED:
        fake_cuda.run_last_programs_only(monkeypatch, 32)
    elif torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")

    def make_tensor(last):
        tensor = torch.empty(2**31 // last.shape[1] + 8, last.shape[1], dtype=last.dtype, device=DEVICE)
        tensor[-8:] = last
        return tensor

    return make_tensor


def test_selection_indexes_more_than_2_to_the_31_elements(make_huge_tensor, monkeypatch):
    """The interpreter computes only the last rows and latents, and the last 8 rows are checked."""
    latent_count = 2**15
    x, weight, bias, threshold = make_exact_encoder_inputs(2**16 + 8, 1, latent_count, -2.0)
    threshold[:-4096] = torch.inf
    row_counts = torch.zeros(len(x), dtype=torch.int32, device=DEVICE)
    expected = reference.select_threshold(x[-8:], weight, bias, threshold)

    mask = encoder.encode_to_mask(x, weight, bias, threshold, row_counts)
    mask.words[-8:, :-128] = 0
    row_counts[:-8] = 0
    offsets = torch.nn.functional.pad(row_counts.cumsum(0), (1, 0))
    codes = bitmask.unpack_mask(mask, offsets, latent_count, torch.float32)

    assert len(expected.indices) > 0
    assert_same_codes(Codes(offsets[-9:], codes.indices, codes.values, expected.shape), expected)
    last_rows = torch.randn(8, latent_count, device=DEVICE).bfloat16()
    indices = topk_selection.get_topk_indices(make_huge_tensor(last_rows), 3)
    assert torch.equal(indices[-8:], compute_expected_topk(last_rows, 3))


def test_update_matrix_indexes_more_than_2_to_the_31_elements(make_huge_tensor):
    small = Adam(torch.randn(8, 2048, device=DEVICE), torch.bfloat16)
    (codes,) = convert_all(DEVICE, make_ragged_codes(4, 8))
    large = Adam(small.weight)
    for name in ("weight", "low_precision_weight", "exp_avg", "exp_avg_sq"):
        setattr(large, name, make_huge_tensor(getattr(small, name)))
    latents = len(large.weight)
    source = torch.randn(4, 2048, device=DEVICE)
    large.step_counts = torch.zeros(latents, device=DEVICE)
    shifted = Codes(codes.offsets, codes.indices + latents - 8, codes.values, (4, latents))
    backend = make_training_backend()
    for adam, nonzeros in ((small, codes), (large, shifted)):
        backend.apply_factored_gradient(adam, make_factored_gradient(nonzeros, source), 0.1, True)
    assert_close(large.weight[-8:], small.weight)
    assert_close(
        backend.compute_residual(shifted, large.low_precision_weight, source[0], source),
        backend.compute_residual(codes, small.low_precision_weight, source[0], source),
    )

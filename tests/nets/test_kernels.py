import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fairdraw.nets.cpu import functions
from fairdraw.nets.cpu.simd import LANES
from fairdraw.nets.layers import Conv3x3, attend

sides, counts = st.integers(1, 19), st.integers(1, 5)
widths = st.integers(1, 3).map(lambda panels: panels * LANES)


def assert_same_with_gradients(ours, reference, *inputs):
    """The reference runs in float64, so that only our rounding is measured."""
    results = []
    for function, dtype in ((ours, torch.float32), (reference, torch.float64)):
        leaves = [each.to(dtype).clone().requires_grad_() for each in inputs]
        output = function(*leaves)
        probe = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, leaves, probe.to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 5e-5 * expected.abs().max()


@given(counts, widths, widths, sides, sides)
def test_convolution_and_its_gradients_equal_the_direct_sum(count, inputs, outputs, height, width):
    torch.manual_seed(0)
    assert_same_with_gradients(
        lambda x, w, b, s: functions.Convolution.apply(x, w, functions.transform_filters(w), b, s),
        lambda x, w, b, s: functional.conv2d(x, w, padding=1) + b[..., None, None] + s,
        torch.randn(count, inputs, height, width),
        torch.randn(outputs, inputs, 3, 3),
        torch.randn(count, outputs),
        torch.randn(count, outputs, height, width),
    )


@given(counts, widths, st.sampled_from([1, 2, 8]), st.integers(3, 19), st.integers(3, 19))
def test_normalisation_and_its_gradients_equal_pytorchs(count, channels, groups, height, width):
    torch.manual_seed(0)
    assert_same_with_gradients(
        lambda x, w, b: functions.NormSiLU.apply(x, groups, w, b, 1e-5),
        lambda x, w, b: functional.silu(
            functional.group_norm(x, groups) * w[..., None, None] + b[..., None, None]
        ),
        3 * torch.randn(count, channels, height, width) + 2,
        torch.randn(count, channels),
        torch.randn(count, channels),
    )


@pytest.mark.parametrize(
    ("count", "channels", "groups", "side"), [(2, 64, 8, 19), (1, 96, 8, 5), (3, 6, 2, 3)]
)
def test_the_gpu_kernels_and_their_gradients_equal_pytorchs(
    triton_device, count, channels, groups, side
):
    from fairdraw.nets.cuda.functions import Addition, NormSiLU

    def ours(*inputs):
        x, shift, skip, w, b = (each.to(triton_device) for each in inputs)
        x = Addition.apply(Addition.apply(1 * x, shift.expand(count, -1), skip), b, None)
        return NormSiLU.apply(x, groups, w, b, 1e-5).cpu()

    def reference(x, shift, skip, w, b):
        normal = functional.group_norm(x + (shift + b)[..., None, None] + skip, groups)
        return functional.silu(normal * w[..., None, None] + b[..., None, None])

    torch.manual_seed(0)
    images, skip = 3 * torch.randn(2, count, channels, side, side + 1) + 1
    affine = torch.randn(2, count, channels)
    assert_same_with_gradients(ours, reference, images, torch.randn(1, channels), skip, *affine)


def test_silu_holds_at_extremes_and_keeps_nan():
    biases = torch.zeros(1, LANES)
    biases[0, :5] = torch.tensor([-1e4, -30, 30, 1e4, torch.nan])
    found = functions.NormSiLU.apply(torch.zeros(1, LANES, 1, 1), 1, biases * 0 + 1, biases, 1e-5)
    torch.testing.assert_close(found[..., 0, 0], functional.silu(biases), equal_nan=True)


@given(counts, st.integers(1, 3), widths, widths)
def test_attention_equals_pytorchs(count, heads, tokens, width):
    torch.manual_seed(0)
    inputs = torch.randn(3, count, heads, tokens, width)
    torch.testing.assert_close(attend(*inputs), functional.scaled_dot_product_attention(*inputs))


def test_changed_weights_are_not_served_from_the_filter_cache():
    layer, images = Conv3x3(LANES, LANES).eval(), torch.randn(4, LANES, 16, 16)
    with torch.no_grad():
        layer(images)
        layer.weight.mul_(-2)
        expected = functional.conv2d(images, layer.weight, layer.bias, padding=1)
        torch.testing.assert_close(layer(images), expected, atol=2e-4, rtol=0)


@pytest.mark.skipif(LANES == 8, reason="this processor already runs the narrow kernels")
def test_kernels_also_hold_on_processors_with_narrow_vectors(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+sse2"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    command += ["-k", "not gpu"]
    environment = os.environ | generic | {"NUMBA_CACHE_DIR": str(tmp_path)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
    assert "1 skipped" in finished.stdout

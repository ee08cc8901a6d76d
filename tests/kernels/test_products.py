"""The products of an update: the CPU kernel against its definition, and all against fp64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import share_of
from support import assert_same, with_threads

from halfstep.kernels import Kernels, products
from halfstep.kernels.cpu import products as kernel

# Around the sides of squares, tiles and blocks.
SIZES = st.sampled_from([1, 2, 6, 7, 8, 13, 16, 31, 33, 64, 255, 257, 385, 530])
CPU = torch.device("cpu")


def operands(make, rows, columns, depth, symmetric, by_column):
    left, right = make((rows, depth)).bfloat16(), make((depth, columns)).bfloat16()
    if by_column:
        left, right = left.T.contiguous().T, right.T.contiguous().T
    addend = make((rows, rows if symmetric else columns))
    return left, left.T if symmetric else right, (addend + addend.T if symmetric else addend)


@settings(max_examples=share_of(120))
@given(st.tuples(SIZES, SIZES, SIZES), st.booleans(), st.booleans(), st.booleans())
def test_exact_sums_are_rounded_once(monkeypatch, sizes, symmetric, by_column, adds):
    torch.manual_seed(0)
    monkeypatch.setattr(products, "_TILE", 200)
    left, right, addend = operands(
        lambda shape: torch.randint(-20, 21, shape) / 8, *sizes, symmetric, by_column
    )
    expected = left.double() @ right.double()
    options = {"addend": addend.bfloat16(), "alpha": 1.5, "beta": -0.25} if adds else {}
    expected = expected * 1.5 - addend / 4 if adds else expected
    for product in (kernel.product, products.WIDE):
        found = product(left, right, symmetric=symmetric, **options)
        assert torch.equal(found, expected.bfloat16()) and found.is_contiguous()


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_kernel_has_the_bits_of_its_definition_with_any_threads(symmetric):
    left, right, addend = operands(torch.randn, 403, 131, 600, symmetric, False)
    options = {"addend": addend.bfloat16(), "alpha": 2.0315, "beta": -4.775}
    expected = products.product(left, right, **options)
    for threads in (1, 2):
        found = with_threads(threads, kernel.product, left, right, symmetric=symmetric, **options)
        assert_same(found, expected)


def test_the_kernel_refuses_what_it_would_misread():
    square = torch.ones(4, 4).bfloat16()
    for wrong in ((square, square[:3]), (square, square.float()), (square, square, square[:1])):
        with pytest.raises(ValueError, match="bf16 matrices"):
            kernel.product(*wrong)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_gets_bf16_products_only_if_it_has_them(has_bf16, our_products, monkeypatch):
    monkeypatch.delenv("HALFSTEP_ARITHMETIC", raising=False)
    monkeypatch.setenv("HALFSTEP_KERNELS", "numba")
    monkeypatch.setattr("halfstep.internals.cpu_multiplies_in", lambda _: has_bf16)
    assert Kernels().product(CPU) is (products.NATIVE if has_bf16 else kernel.product)

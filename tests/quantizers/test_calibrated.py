"""Rounding with statistics of the inputs, and the choice of widths."""

import itertools

import pytest
import torch

from quantplug import CheckpointError, Scheme, quantize
from quantplug.quantizers import Recipe
from quantplug.quantizers.budget import choose_widths
from quantplug.quantizers.calibrated import Statistics, quantize_calibrated
from tests.support import relative_error

COLUMNS = 200  # neither whole groups, nor whole runs of the column loop
FLOATS = "fp8", "fp8-block", "nvfp4", "mxfp4", "nf4"
RECIPES = [*(f"int{bits}-g64" for bits in range(1, 9)), "int4-g32-sym", "int8-sym", "int3-g64-hqq", *FLOATS]


def correlated(tokens=4096):
    mixing = torch.randn(COLUMNS, COLUMNS, generator=torch.Generator().manual_seed(1))
    return torch.randn(tokens, COLUMNS) * torch.logspace(0, -2, COLUMNS) @ mixing


def statistics_of(dense, *arguments):
    statistics = Statistics([dense])
    statistics.add(*arguments)
    return statistics


def rounded(dense, recipe, *arguments):
    ((result,),) = quantize_calibrated([statistics_of(dense, *arguments)], Recipe.parse(recipe).scheme, torch.float32)
    return result


def values(result):
    return result.weights[0].dequantize(torch.float32)


@pytest.mark.parametrize("recipe", RECIPES)
def test_outputs_on_new_inputs_are_much_closer_than_with_plain_rounding(recipe):
    dense, unseen = torch.randn(48, COLUMNS), correlated()
    result, plain = rounded(dense, recipe, correlated()), quantize(dense, recipe)
    assert result.weights[0].scheme == plain.scheme and result.weights[0].column_group is None
    errors = [(unseen @ (kl - dense).T).square().sum() for kl in (values(result), plain.dequantize(torch.float32))]
    assert errors[0] < errors[1] * (0.8 if recipe == "int1-g64" else 0.4)


@pytest.mark.parametrize("recipe", ["int3-g64", "int4-g64-sym", "int4-g64-hqq", "nvfp4", "fp8-block"])
def test_rows_make_up_for_each_other_where_their_gradients_are_alike(recipe):
    matrices, x, scheme = torch.randn(150, COLUMNS).split([100, 50]), correlated(), Recipe.parse(recipe).scheme
    readers, losses = torch.randn(4, 150), []
    for tokens in (0, 2048):
        (statistics := Statistics(matrices)).add(x)
        statistics.gradients = torch.randn(tokens, len(readers)) @ readers
        (results,) = quantize_calibrated([statistics], scheme, torch.float32)
        errors = torch.cat([values(result) for result in results]) - torch.cat(matrices)
        losses.append((x @ errors.T @ readers.T).square().sum())
    assert losses[1] < 0.4 * losses[0]


def test_each_outputs_error_is_reported():
    dense, x = torch.randn(48, COLUMNS) * torch.logspace(-2, 0, 48)[:, None], torch.randn(16384, COLUMNS)
    result = rounded(dense, "int4-g64", x)
    actual = (x @ (values(result) - dense).T).square().sum(0)
    torch.testing.assert_close(result.errors, actual, rtol=0.05, atol=0)  # the damping counts too


def test_errors_of_earlier_layers_are_mended():
    dense = torch.randn(48, COLUMNS)
    leak = 0.3 * torch.randn(48, COLUMNS)
    x = torch.randn(65536, COLUMNS)  # so many tokens that the damping is near its floor
    mended = rounded(dense, "int8-g64", x, 0.25 * x, x @ leak.T)
    assert relative_error(values(mended), 1.25 * dense + leak) < 0.02  # with no correction it would be 0.3


def test_with_few_tokens_the_correction_is_a_ridge_regression():
    """Damping and the discount for noise both shorten the step on purpose, so the exact weights are no reference."""
    tokens = 4096
    dense = torch.randn(48, COLUMNS)
    x = torch.randn(tokens, COLUMNS)
    output_error = x @ (0.4 * torch.randn(48, COLUMNS)).T
    hessian = x.double().T @ x.double()
    damping = (0.02 + 1.5 * COLUMNS / tokens) * hessian.diagonal().mean()
    step = torch.linalg.solve(hessian + damping * torch.eye(COLUMNS), x.double().T @ output_error.double()).T
    # The two halves of the tokens have different Hessians, and about this share of the step then looks like noise.
    expected = (dense + (1 - COLUMNS / tokens) * step).float()
    rounding_error = relative_error(quantize(expected, "int8-g64").dequantize(torch.float32), expected)
    assert relative_error(values(rounded(dense, "int8-g64", x, None, output_error)), expected) < 1.2 * rounding_error


def test_noise_in_the_outputs_is_not_chased():
    dense = torch.randn(48, COLUMNS)
    x = torch.randn(4096, COLUMNS)
    unmoved = rounded(dense, "int8-g64", x, None, 20 * torch.randn(4096, 48))  # a full step would be 0.3 off
    assert relative_error(values(unmoved), dense) < 0.03


def test_a_batch_gives_what_each_gives_alone():
    layers = [(torch.randn(16, COLUMNS), correlated(512) * torch.rand(COLUMNS)) for _ in range(3)]
    together = quantize_calibrated([statistics_of(*layer) for layer in layers], Scheme(3, 64), torch.float32)
    for (dense, x), (result,) in zip(layers, together, strict=True):
        assert (values(result) == values(rounded(dense, "int3-g64", x))).float().mean() > 0.95


@pytest.mark.parametrize("recipe", ["int4-g64", "int4-g64-sym", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("x", [torch.zeros(9, COLUMNS), torch.ones(4096, COLUMNS), torch.eye(COLUMNS)[:3] * 1e15])
def test_a_singular_hessian_and_empty_groups_give_a_sound_weight(x, recipe):
    dense = torch.randn(16, COLUMNS)
    dense[3], dense[:, 64:128] = 0, 0
    result = values(rounded(dense, recipe, x, torch.zeros_like(x)))
    assert relative_error(result, dense) < 0.15 and result[dense == 0].abs().max() < 1e-30


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_hessian_that_is_not_finite_is_refused(value):
    with pytest.raises(CheckpointError, match="overflow or hold NaN"):
        rounded(torch.randn(16, COLUMNS), "int4-g64", correlated(64).index_fill(0, torch.tensor(5), value))


@pytest.mark.parametrize("rotation", [0, 64])
def test_each_tokens_error_is_reported_for_each_matrix(rotation):
    x, matrices = torch.randn(512, 128) * torch.rand(512, 1), torch.randn(40, 128).split([24, 16])
    statistics = Statistics(matrices)
    statistics.add(x)
    statistics.probe = x[:9].clone()
    (results,) = quantize_calibrated([statistics], Scheme(3, 64, rotation=rotation), torch.float32)
    for dense, result in zip(matrices, results, strict=True):
        actual = (x[:9] @ (dense - result.weights[0].dequantize(torch.float32)).T).square().sum(1)
        torch.testing.assert_close(result.token_errors, actual, rtol=1e-3, atol=0)


@pytest.mark.parametrize("budget", [10, 13, 17, 24, 40, 99])
def test_widths_are_the_best_that_fit(budget):
    kl_estimates = {"a": 1.0, "b": 30.0, "c": 0.01, "d": 5.0, "e": 0.4}
    widths = (2, 3, 4, 8)

    def total(chosen):
        return sum(kl / (2**bits - 1) ** 2 for kl, bits in zip(kl_estimates.values(), chosen, strict=True))

    chosen = choose_widths(
        {name: {bits: bits for bits in widths} for name in kl_estimates}, kl_estimates, 3, budget
    ).values()
    best = min(total(each) for each in itertools.product(widths, repeat=5) if sum(each) <= budget)
    assert sum(chosen) <= budget and total(chosen) <= 1.05 * best

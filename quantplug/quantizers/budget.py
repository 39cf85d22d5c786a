"""Shares a budget of bytes among layers, for the least KL divergence from the dense model."""

from collections.abc import Mapping
from itertools import pairwise


def choose_widths(
    sizes: Mapping[str, Mapping[int, int]], kl_estimates: Mapping[str, float], measured_bits: int, budget: int
) -> dict[str, int]:
    """Return the number of bits for each layer, so that all layers together take at most `budget` bytes.

    `sizes` has each layer's bytes at each width, and `kl_estimates` its share of the KL divergence at `measured_bits`.
    The narrowest widths must fit the budget.

    The divergence goes with the square of the grid's step. So each wider code gains less per byte than the one before,
    and it is close to optimal to take the upgrades in the order of their gain per byte.
    """

    def relative_kl(bits: int) -> float:
        return ((2**measured_bits - 1) / (2**bits - 1)) ** 2

    def gain_per_byte(upgrade: tuple[str, int, int]) -> float:
        name, narrow, wide = upgrade
        gain = kl_estimates[name] * (relative_kl(narrow) - relative_kl(wide))
        return gain / max(sizes[name][wide] - sizes[name][narrow], 1)

    widths = {name: min(by_width) for name, by_width in sizes.items()}
    bytes_left = budget - sum(sizes[name][bits] for name, bits in widths.items())
    upgrades = [(name, narrow, wide) for name, by_width in sizes.items() for narrow, wide in pairwise(sorted(by_width))]
    for name, narrow, wide in sorted(upgrades, key=gain_per_byte, reverse=True):
        cost = sizes[name][wide] - sizes[name][narrow]
        if widths[name] == narrow and cost <= bytes_left:
            widths[name] = wide
            bytes_left -= cost
    return widths

"""Shares a number of bytes among layers, for the least harm."""

from collections.abc import Mapping
from itertools import pairwise


def choose_widths(
    sizes: Mapping[str, Mapping[int, int]], harm: Mapping[str, float], measured_bits: int, budget: int
) -> dict[str, int]:
    """`sizes` has each layer's bytes at each width, and `harm` its harm at `measured_bits`. The narrowest must fit.

    Harm goes with the square of the grid's step. So each wider code gains less a byte than the one before, and it is
    close to best to take the upgrades in the order of their gain a byte.
    """

    def gain_a_byte(upgrade: tuple[str, int, int]) -> float:
        name, narrow, wide = upgrade
        before, after = (((2**measured_bits - 1) / (2**bits - 1)) ** 2 for bits in (narrow, wide))
        return harm[name] * (before - after) / max(sizes[name][wide] - sizes[name][narrow], 1)

    widths = {name: min(own) for name, own in sizes.items()}
    left = budget - sum(sizes[name][bits] for name, bits in widths.items())
    upgrades = [(name, *pair) for name, own in sizes.items() for pair in pairwise(sorted(own))]
    for name, narrow, wide in sorted(upgrades, key=gain_a_byte, reverse=True):
        if widths[name] == narrow and (cost := sizes[name][wide] - sizes[name][narrow]) <= left:
            widths[name], left = wide, left - cost
    return widths

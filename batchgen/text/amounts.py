"""Amounts of money, in no particular currency."""

import math


def show_amount(amount: float) -> str:
    """With two decimals, or with as many as a small amount needs for two digits."""
    decimals = max(2, 1 - math.floor(math.log10(amount))) if amount > 0 else 2
    return f"{amount:,.{decimals}f}"

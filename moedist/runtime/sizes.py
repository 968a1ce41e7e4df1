"""Integer arithmetic on sizes. Triton's helpers cost microseconds a call, and Triton is absent without a GPU."""


def cdiv(n: int, unit: int) -> int:
    return (n + unit - 1) // unit


def round_up(n: int, unit: int) -> int:
    return cdiv(n, unit) * unit


def next_power_of_2(n: int) -> int:
    return 1 << max(int(n) - 1, 0).bit_length()

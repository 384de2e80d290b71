"""Chooses samples from all over the data, which is often sorted by folder, speaker or date."""


def held_out_positions(count: int, most: int) -> list[int]:
    """Returns about every fourth position from the second on, or else `most`, evenly spaced."""
    wanted = min(most, len(range(1, count, 4)))
    return [1 + index * max(count, 4 * wanted) // wanted for index in range(wanted)]


def spread_order(count: int) -> list[int]:
    """Returns all positions, in an order of which every beginning covers the data evenly."""
    golden_ratio = (5**0.5 - 1) / 2  # Unlike a fixed stride, it falls in step with no period.
    return sorted(range(count), key=lambda position: position * golden_ratio % 1)

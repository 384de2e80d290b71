"""Chooses samples from all over the data, which is often sorted by folder, speaker or date."""

import operator
import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def steering_positions(count: int, most: int) -> list[int]:
    """Returns about every fourth position from the second on, or else `most`, evenly spaced."""
    wanted = min(most, len(range(1, count, 4)))
    return [1 + index * max(count, 4 * wanted) // wanted for index in range(wanted)]


def testing_positions(count: int, others: Sequence[int], most: int) -> list[int]:
    """Draws a quarter of `count` positions, or else `most`, that are neither 0 nor in `others`.

    They are drawn at random, as what they show is taken to hold for all of the data.
    """
    free = sorted(set(range(1, count)) - set(others))
    return sorted(random.Random(0).sample(free, min(most, count // 4, len(free))))


def spread_part(items: Iterable[Item], most: int) -> list[Item]:
    """Draws up to `most` items from the whole source, in their order, and holds no more than those.

    The draw is seeded, so it is the same each time. A fixed step would take only one kind from
    data whose kinds take turns.
    """
    kept, generator = list[tuple[int, Item]](), random.Random(0)
    for index, item in enumerate(items):
        if index < most:
            kept.append((index, item))
        elif (place := generator.randrange(index + 1)) < most:
            kept[place] = index, item
    return [item for _, item in sorted(kept, key=operator.itemgetter(0))]


def spread_order(count: int) -> list[int]:
    """Returns all positions, in an order of which every beginning covers the data evenly."""
    golden_ratio = (5**0.5 - 1) / 2  # Unlike a fixed stride, it falls in step with no period.
    return sorted(range(count), key=lambda position: position * golden_ratio % 1)

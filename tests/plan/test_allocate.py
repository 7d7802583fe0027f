import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynquant_hf.plan.allocate import allocate


def problem(seed, count):
    """Losses fall about fourfold with each bit, as real ones do."""
    draw = random.Random(seed)
    layers = []
    for _ in range(count):
        size, stake = draw.choice([8, 24, 64]), draw.lognormvariate(0, 1.5)
        layers.append([(size * bits, stake * draw.uniform(0.7, 1.3) / 4**bits) for bits in (2, 3, 4, 5, 8)])
    return layers, draw.randint(*(sum(choices[end][0] for choices in layers) for end in (0, -1)))


def totals(choices):
    return tuple(map(sum, zip(*choices, strict=True)))


def chosen(layers, *args):
    return totals([choices[pick] for choices, pick in zip(layers, allocate(layers, *args), strict=True)])


def feasible(layers, budget):
    return [each for each in map(totals, itertools.product(*layers)) if each[0] <= budget]


@given(st.integers(0, 10**6))
def test_two_layers_are_solved_exactly(seed):
    layers, budget = problem(seed, 2)
    assert chosen(layers, budget)[1] == pytest.approx(min(loss for _, loss in feasible(layers, budget)))


def test_five_layers_come_close_to_brute_force():
    ratios = []
    for seed in range(40):
        layers, budget = problem(seed, 5)
        size, loss = chosen(layers, budget)
        assert size <= budget
        ratios.append(loss / min(loss for _, loss in feasible(layers, budget)))
    assert sum(ratios) / len(ratios) < 1.02


def test_bytes_are_used_up_when_asked():
    layers = [[(10, 5.0), (20, 1.0)], [(10, 5.0), (24, 2.0)]]
    assert allocate(layers, 35) == [1, 0]
    assert allocate(layers, 35, 2) == [0, 1]
    assert allocate(layers, 1000, 2) == [1, 1]


def test_a_large_step_is_taken_if_only_that_uses_up_the_bytes():
    layers = [[(10, 1.0), (40, 0.9)], *[[(10, 5.0), (20, 1.0)]] * 3]
    assert allocate(layers, 80) == [0, 1, 1, 1]
    assert chosen(layers, 80, 2)[0] == 80


def test_an_impossible_budget_raises():
    with pytest.raises(ValueError, match="by 1 bytes"):
        allocate([[(10, 1.0)], [(5, 1.0), (6, 0.0)]], 14)

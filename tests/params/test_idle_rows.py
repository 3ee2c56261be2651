"""Catching rows up in closed form, against Adam's steps with no gradient."""

import pytest
import torch

from mccr_dist.params.adam import Step
from mccr_dist.params.idle_rows import IdleSteps


def idled(busy, idle, decay, averaged=0):
    """The weights, average and moments: after the `busy` steps, after the `idle` ones too, and caught up on those."""
    generator = torch.Generator().manual_seed(0)
    weights = 0.3 * torch.randn(5, 64, generator=generator)
    rows, steps = [weights, weights.clone(), torch.zeros(5, 64), torch.zeros(5, 64)], torch.zeros(())
    for done in range(busy + idle):
        if done == busy:
            before = [one.clone() for one in rows]
        step = Step(0.025, lambda name: decay, 0.9, averaged + done)
        step.apply("", weights, 1e-3 * torch.randn(5, 64, generator=generator) * (done < busy), *rows[2:], steps)
        rows[1].lerp_(weights, step.rate())
    caught_up = [one.clone() for one in before]
    IdleSteps(step, busy + idle, 0, weights.device).catch_up("", torch.full((5,), busy), *caught_up)
    return before, rows, caught_up


@pytest.mark.parametrize("averaged", [0, 10**9])
@pytest.mark.parametrize(("busy", "idle"), [(2, 1), (3, 4), (20, 5), (10, 150)])
def test_without_weight_decay_it_is_exact(busy, idle, averaged):
    _, stepped, caught_up = idled(busy, idle, 0, averaged)
    for expected, found in zip(stepped, caught_up, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("busy", "idle", "decay"),
    [(20, 1, 1e-4), (20, 5, 1e-4), (20, 40, 1e-4), (20, 5, 1e-2), (0, 2, 1e-4), (0, 60, 1e-4)],
)
def test_with_it_most_of_the_way_is_made_up(busy, idle, decay):
    for before, expected, found in zip(*(rows[:2] for rows in idled(busy, idle, decay)), strict=True):
        assert (found - expected).norm() < 0.3 * (before - expected).norm()


def test_a_row_that_is_up_to_date_stays_as_it_is():
    rows = idled(3, 1, 1e-4)[1]
    same = [one.clone() for one in rows]
    IdleSteps(Step(0.025, lambda name: 1e-4, 0.9, 3), 4, 0, rows[0].device).catch_up("", torch.full((5,), 4), *same)
    assert all(map(torch.equal, same, rows))

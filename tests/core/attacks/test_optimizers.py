"""The optimizers, on linear losses, whose minimum within the budget is known."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhui_core.attacks.optimizers import minimize_with_apgd, minimize_with_square

OPTIMIZERS = {
    "apgd": partial(minimize_with_apgd, steps=10),
    "apgd_random_start": partial(minimize_with_apgd, steps=10, random_start=True),
    "square": partial(minimize_with_square, queries=30),
}


def create_objective(weights, success_losses=None, batch_sizes=None):
    def compute_loss(candidates, indices):
        if batch_sizes is not None:
            batch_sizes.append(len(indices))
        loss = (candidates * weights[indices]).sum((1, 2, 3))
        return loss, loss <= (-torch.inf if success_losses is None else success_losses[indices])

    return compute_loss


@settings(max_examples=25)
@given(
    name=st.sampled_from(list(OPTIMIZERS)),
    levels=st.integers(1, 64),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 6), st.integers(1, 6)),
)
def test_result_has_8_bits_and_stays_within_the_budget(name, levels, shape):
    images = torch.randint(256, shape) / 255
    actual = OPTIMIZERS[name](create_objective(torch.randn(shape)), images, eps=levels / 255)
    assert actual.min() >= 0 and actual.max() <= 1
    assert (255 * (actual - images)).abs().max() <= levels + 1e-3
    torch.testing.assert_close(255 * actual, (255 * actual).round(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "optimize", [OPTIMIZERS["apgd"], partial(minimize_with_square, queries=1000)]
)
def test_linear_loss_reaches_the_corner_of_the_budget(optimize):
    images, weights = torch.full((3, 2, 3, 3), 128 / 255), torch.randn(3, 2, 3, 3)
    actual = optimize(create_objective(weights), images, eps=4 / 255)
    torch.testing.assert_close(actual, images - 4 / 255 * weights.sign())


def test_apgd_converges_to_an_interior_minimum():
    images = torch.full((2, 1, 4, 4), 128 / 255)
    expected = images + torch.randint(-12, 13, images.shape) / 255

    def compute_loss(candidates, indices):
        return (candidates - expected[indices]).square().sum((1, 2, 3)), indices < 0

    actual = minimize_with_apgd(compute_loss, images, eps=16 / 255, steps=60)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_successful_image_is_not_evaluated_again(name):
    images, batch_sizes = torch.full((2, 1, 2, 2), 128 / 255), []
    objective = create_objective(torch.ones_like(images), torch.tensor([9, -9]), batch_sizes)
    OPTIMIZERS[name](objective, images, eps=4 / 255)
    assert batch_sizes[0] == 2 and set(batch_sizes[1:]) == {1}


def test_one_success_stops_its_whole_group():
    images, batch_sizes = torch.full((3, 1, 2, 2), 128 / 255), []
    objective = create_objective(torch.ones_like(images), torch.tensor([9, -9, -9]), batch_sizes)
    minimize_with_apgd(objective, images, eps=4 / 255, steps=2, groups=torch.tensor([0, 0, 1]))
    assert batch_sizes == [3, 1, 1]

import pytest
import torch

from mccr_dist.models.mccr.mixing import mix, mix_plainly
from tests.parts import assert_close


@pytest.mark.parametrize(("views", "criteria", "nodes"), [(4, 3, 7), (5, 3, 7), (2, 1, 7), (2, 0, 7), (4, 3, 0)])
def test_the_compiled_mix_equals_the_plain_one_in_values_and_gradients(views, criteria, nodes):
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(shape, generator=generator, requires_grad=True)
        for shape in ((views, nodes, 5), (5, 5), (views - 1, 5), (nodes, 5))
    )
    results = []
    for function in (mix, mix_plainly):
        mixed, attention, *parts = function(*inputs, criteria)
        results.append(
            [
                mixed,
                attention,
                *torch.autograd.grad(mixed + parts[1].square(), inputs, upstream, materialize_grads=True),
            ]
        )
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)

"""Numbers that float32 cannot work with are refused in Python as on the command line."""

import jax
import pytest

import mfgnn as mf
from mfgnn.arguments import count, positive_finite
from mfgnn.errors import InputError

USES = {
    "std": lambda data, value: mf.Gaussian(value),
    "box": lambda data, value: mf.Uniform(-value, value),
    "alpha": lambda data, value: mf.Problem(data, mf.GCN(), value),
    "output_bound": lambda data, value: mf.GCN(output_bound=value),
    "friction": lambda data, value: mf.BAOAB(friction=value),
    "step_size": lambda data, value: mf.simulate(
        mf.Problem(data, mf.GCN(), 1.0), key=jax.random.key(0), step_size=value
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_number_that_overflows_is_refused(small, name):
    squared = (1e20, 1e-20) if name in ("std", "box") else ()
    for value in (*squared, 1e39, 1e200, 10**400, 1e-39, 1e-200):
        with pytest.raises(InputError, match=name):
            USES[name](small, value)


@pytest.mark.parametrize("walls", [(1, 1 + 1e-9), (1e30, 1e30 + 1e16), ("0", "1"), (None, 1)])
def test_a_box_needs_two_walls_in_float32(walls):
    with pytest.raises(InputError, match="box"):
        mf.Uniform(*walls)


def test_numbers_that_stay_on_the_host():
    assert positive_finite("seconds", 1e200) == 1e200
    with pytest.raises(InputError, match="steps must be a whole number"):
        count("steps", 10**400)

"""No sequence of public calls crashes the process."""

import contextlib

import numpy as np
import parts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cynn
from cynn.testing import cases

INVALID_VALUES = st.sampled_from(
    [None, "text", 3.5, [], [[]], [[1], [2, 3]], {}, object(), [None], 1j]
)


ANY_ARRAY = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))


@pytest.mark.filterwarnings("ignore")
@given(cases(), st.data())
def test_random_call_sequences_return_or_raise(case, data):
    net, x = case
    out, trainer = net.predict(x), parts.trainer(net, cynn.MeanSquaredError())
    frozen = net.freeze(x.shape[1:])
    values = st.sampled_from([x, out, x[:1], x[:0], x.T, out[:1]]) | INVALID_VALUES | ANY_ARRAY
    calls = [
        (net.forward, 1), (net.backward, 2), (net.predict, 1), (net[0].forward, 1),
        (net[-1].backward, 2), (trainer.step, 2), (trainer.step, 3), (trainer.evaluate, 2),
        (lambda *pair: trainer.fit(*pair, verbose=False), 2), (frozen.predict, 1),
        (frozen.predict, 2), (frozen.jacobian, 1), (cynn.CrossEntropy(), 2), (net.resize, 1),
        (cynn.Standardize.from_data, 1), (net.summary, 1),
        (lambda: net.update(trainer.optimizer), 0),
    ]  # fmt: skip
    for _ in range(12):
        call, count = data.draw(st.sampled_from(calls))
        arguments = [data.draw(values) for _ in range(count)]
        with contextlib.suppress(ValueError, FloatingPointError, MemoryError):
            call(*(value.copy() if isinstance(value, np.ndarray) else value for value in arguments))
    assert net.predict(x).shape == out.shape
    assert all(np.isfinite(value).all() for value in net.state().values())


@pytest.mark.parametrize("name", [n for n in cynn.__all__ if isinstance(getattr(cynn, n), type)])
def test_uninitialized_objects_do_not_crash(name):
    cls, x = getattr(cynn, name), np.ones((2, 3, 3, 1))
    for method in "forward", "predict", "step", "__call__":
        with contextlib.suppress(ValueError, TypeError, AttributeError, RuntimeError, LookupError):
            result = getattr(cls.__new__(cls), method)(
                *[x] * (1 + (method in ("step", "__call__")))
            )
            assert np.isfinite(result).all()

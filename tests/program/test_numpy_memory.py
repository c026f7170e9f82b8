"""A tensor and a NumPy array that traced code makes of one another share their memory, or the code raises."""

import numpy as np
import pytest
import torch

import flaxbridge as fb
from tests.compare import assert_same
from tests.program.test_extensions import COMPILED, TRACED, Net, X

pytestmark = pytest.mark.filterwarnings("ignore:A compiled function runs as Python")


def the_array_is_written(net, x):
    tensor = torch.from_numpy(array := np.zeros(2, np.float32))
    other, first = torch.as_tensor(array)[1:], x + tensor
    array[:] = 5, 6
    return first + tensor * other


def nobody_reads_the_array(net, x):
    for start in range(2):
        array = np.full(2, start, np.float32)
        x = torch.from_numpy(array).add_(x[0]).div_(2)[None]
    return x


def only_its_shape_is_read(net, x):
    tensor = torch.from_numpy(array := np.ones(2, np.float32)).mul_(x[0] + 1)
    size, array = array.shape[0], np.ones(1)
    return tensor * size * float(array[0])


def a_copy_is_written(net, x):
    array = np.zeros(2, np.float32)
    return (
        torch.tensor(array).add_(x[0]) + torch.from_numpy(array).double().add_(1).float() + float(array.sum())
    )


def the_array_is_read(net, x):
    tensor = torch.from_numpy(array := np.zeros(2, np.float32))
    tensor += 1
    return x + float(array.sum())


def it_is_read_in_the_next_turn(net, x):
    array = np.zeros(2, np.float32)
    for _ in range(2):
        torch.as_tensor(array)[0] += 1
    return x


def a_tensors_array_is_read(net, x):
    arrays = [(tensor := torch.zeros(2)).numpy()]
    tensor += 1
    return x + float(arrays[0].sum())


def two_tensors(net, x):
    first, second = map(torch.from_numpy, [np.zeros(2, np.float32)] * 2)
    first += x[0]
    return second * 2


def an_older_array(net, x):
    return torch.from_numpy(net.array).add_(x[0]) * 2


def history(code, wrap):
    (net := Net(code)).array = np.zeros(2, np.float32)
    call = wrap(net)
    return call(X), call(X), torch.tensor(net.array)


FOLLOWED = [the_array_is_written, nobody_reads_the_array, only_its_shape_is_read, a_copy_is_written]
REFUSED = [
    the_array_is_read,
    it_is_read_in_the_next_turn,
    a_tensors_array_is_read,
    two_tensors,
    an_older_array,
]


@pytest.mark.parametrize(
    ("route", "code"),
    [(route, code) for route in ("jax", "export") for code in FOLLOWED + REFUSED]
    + [(route, code) for route in TRACED for code in FOLLOWED],
)
def test_as_in_torch(route, code):
    assert_same(history(code, (COMPILED | TRACED)[route]), history(code, lambda net: net))


@pytest.mark.parametrize("code", REFUSED)
@pytest.mark.parametrize("route", TRACED)
def test_a_write_that_the_array_would_miss_raises(route, code):
    with pytest.raises(fb.StateError, match=r"(?s)shares memory with a NumPy array.*clone\(\)"):
        history(code, TRACED[route])


def test_an_argument():
    fast, array = fb.compile(lambda x, array: torch.as_tensor(array).add_(x[0]) * 2), np.zeros(2, np.float32)
    assert [fast(X, array)[0] for _ in range(2)] == [2, 4] and (array == 2).all()

"""Tensors become arrays and arrays tensors, with their values and without surprises from shared memory."""

import collections

import jax
import jax.numpy as jnp
import pytest
import torch

import flaxbridge as fb

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
AWKWARD = {
    "transposed": lambda x: x.reshape(4, 6).t(),
    "step-sliced": lambda x: x[::3],
    "expanded": lambda x: x[:4, None].expand(4, 5),
    "unaligned": lambda x: x[1:],
    "empty": lambda x: x.reshape(4, 6)[:0],
    "negated": lambda x: torch.complex(x, x + 1).conj().imag,
    "conjugated": lambda x: torch.complex(x, x + 1).conj(),
    "0-d": lambda x: x[5],
    "channels-last": lambda x: x.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    "parameter": torch.nn.Parameter,
}
DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32),
]


def round_trips(tensor):
    env = fb.default_env()
    yield fb.to_torch(fb.to_jax(tensor))
    yield env.j2t_copy(env.t2j_copy(tensor)).to(tensor.device)
    yield env.to_xla(tensor).to(tensor.device)


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", AWKWARD)
def test_any_layout_gives_torchs_values(kind, device):
    tensor = AWKWARD[kind](torch.arange(24.0, device=device))
    array = fb.to_jax(tensor)
    assert array.tolist() == tensor.tolist() and array.shape == tensor.shape
    assert {d.platform for d in array.devices()} == {"cpu" if device == "cpu" else "gpu"}
    for back in round_trips(tensor):
        torch.testing.assert_close(back, tensor, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_pattern_comes_back(dtype, device):
    tensor = torch.randint(256, (2048,), dtype=torch.uint8, device=device).view(dtype)
    for sample in (tensor, tensor[3]):
        for back in round_trips(sample):
            assert (back.dtype, back.shape, bits(back)) == (dtype, sample.shape, bits(sample))


@pytest.mark.parametrize("device", DEVICES)
def test_bool_comes_back(device):
    tensor = torch.tensor([True, False, True], device=device)
    assert all(back.dtype == torch.bool and torch.equal(back, tensor) for back in round_trips(tensor))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64, torch.float64, torch.complex128])
def test_accuracy_mode_keeps_64_bits(accuracy_mode, dtype):
    tensor = torch.randint(256, (256,), dtype=torch.uint8).view(dtype)
    assert all((back.dtype, bits(back)) == (dtype, bits(tensor)) for back in round_trips(tensor))


@pytest.mark.parametrize("device", DEVICES)
def test_a_later_write_does_not_show_on_the_other_side(device):
    tensor = torch.ones(1 << 16, device=device)
    arrays = [fb.to_jax(tensor), fb.default_env().t2j_copy(tensor), fb.default_env().to_xla(tensor).jax()]
    tensor += 1
    for array in arrays:
        fb.to_torch(array).add_(1)
        fb.default_env().j2t_copy(array).add_(1)
        assert (array == 1).all()


@pytest.mark.parametrize("device", DEVICES)
def test_copy_false_shares_memory(device):
    tensor = torch.ones(64, device=device)
    array = fb.to_jax(tensor, copy=False)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == fb.to_torch(array, copy=False).data_ptr()


@pytest.mark.parametrize("kind", ["step-sliced", "expanded", "unaligned", "negated", "conjugated"])
def test_copy_false_raises_where_it_cannot_share(kind):
    with pytest.raises(ValueError, match="copy=True"):
        fb.to_jax(AWKWARD[kind](torch.arange(24.0)), copy=False)


def test_an_array_outlives_a_resize_of_its_tensor():
    tensor = torch.ones(1024)
    array = fb.to_jax(tensor)
    tensor.resize_(1 << 20).zero_()
    assert array.sum() == 1024 and fb.to_torch(array).resize_(2048).shape == (2048,)


@pytest.mark.parametrize("value", [2**40, -(2**31) - 1, 2**31])
def test_an_integer_that_does_not_fit_names_accuracy_mode(env, value):
    tensor = torch.tensor([0, value])
    assert torch.equal(fb.to_torch(env.to_xla(tensor)), tensor)
    for cross in (fb.to_jax, env.t2j_copy, lambda t: t.to("jax").jax(), lambda t: env.t2j_iso(t.to("jax"))):
        with pytest.raises(OverflowError, match="enable_accuracy_mode"):
            cross(tensor)


def test_64_bit_tensors_give_arrays_of_32_bits_until_x64_is_on(env):
    ints = torch.tensor([2**31 - 1]).to("jax")
    floats = torch.ones(1, dtype=torch.float64).to("jax") * 2
    assert (ints.dtype, ints.jax().dtype, ints.cpu().dtype) == (torch.int64, jnp.int32, torch.int64)
    assert (floats.dtype, floats.jax().dtype) == (torch.float64, jnp.float32)
    fb.enable_accuracy_mode()
    assert (ints + 1).jax() == 2**31


def test_containers_ties_and_other_leaves_are_kept():
    Pair = collections.namedtuple("Pair", "left right")
    shared, key = torch.ones(2), jax.random.key(0)
    tree = {"z": Pair(shared, [shared, None]), 1: "text", "a": collections.OrderedDict(key=key, rate=0.5)}
    back = fb.to_torch(fb.to_jax(tree))
    assert list(back) == ["z", 1, "a"] and back[1] == "text" and back["a"]["key"] is key
    assert type(back["z"]) is Pair and back["z"].left is back["z"].right[0]


def test_iso_calls_do_not_copy():
    env, array = fb.default_env(), jnp.ones(3)
    wrapped = env.j2t_iso({"x": array, "n": 3})
    assert isinstance(wrapped["x"], fb.Tensor) and env.t2j_iso(wrapped)["x"] is array
    with pytest.raises(TypeError, match="t2j_copy"):
        env.t2j_iso(torch.ones(3))


def test_a_sharded_array_is_gathered():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    array = jax.device_put(jnp.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
    assert fb.to_torch(array).tolist() == list(range(8))
    with pytest.raises(ValueError, match="copy=True"):
        fb.to_torch(array, copy=False)


@pytest.mark.parametrize(
    ("tensor", "message"), [(torch.ones(2, device="meta"), "meta"), (torch.ones(2).to_sparse(), "to_dense")]
)
def test_what_cannot_cross_says_why(tensor, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.to_jax(tensor)

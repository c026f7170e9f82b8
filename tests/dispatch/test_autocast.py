"""A trace for a GPU follows CUDA's autocast."""

import jax
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.autocast_test_lists import AutocastTestLists

import flaxbridge as fb
from flaxbridge.base import trees
from flaxbridge.base.compat import jax_core
from flaxbridge.interop import jax_view
from tests.compare import assert_same

HALF, FULL = torch.float16, torch.float32


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=FULL)
    def forward(ctx, x):
        return x @ x


def switched_off(name):
    def fn(x):
        with torch.autocast(name or x.device.type, enabled=False):
            return x @ x

    return fn


# With 200 everywhere, the product is 80,000 / 2, and anything more overflows float16.
CASES = {
    "matmul": (lambda x: x @ x, HALF),
    "sum": (lambda x: (x @ x).sum(), FULL),
    "sum with a dtype": (lambda x: (x @ x).sum(dtype=HALF), HALF),
    "pow": (lambda x: (x @ x) ** 2, FULL),
    "exp": (lambda x: (x @ x / 1000).exp(), FULL),
    "cumsum": (lambda x: (x @ x).cumsum(0), FULL),
    "softmax": (lambda x: (x @ x).softmax(0), FULL),
    "norm, called by torch": (lambda x: F.normalize(x @ x), FULL),
    "layer norm": (lambda x: F.layer_norm(x @ x, (2,)), FULL),
    "widest": (lambda x: torch.addcmul(x @ x, x, x), FULL),
    "only the CPU's policy widens": (lambda x: F.pad((x @ x)[None], (1, 1), "reflect"), HALF),
    "attention": (lambda x: F.scaled_dot_product_attention(*[x[None] / 100] * 3), HALF),
    "a block for cuda": (switched_off("cuda"), FULL),
    "a block for the tensor's device": (switched_off(None), FULL),
    "custom_fwd": (lambda x: InFloat32.apply(x @ x), FULL),
    "asking": (
        lambda x: x.to(torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else FULL),
        HALF,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_under_jax_the_policy_is_that_of_the_hardware(name, monkeypatch):
    monkeypatch.setattr(jax_core, "default_platform", lambda: "gpu")
    fn, dtype = CASES[name]
    with torch.autocast("cpu", HALF):
        result = jax.eval_shape(jax_view(fn), jax.ShapeDtypeStruct((2, 2), "float32"))
        assert torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")
    assert f"torch.{result.dtype}" == str(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["jax", "dynamo"])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_block_for_the_cpu_leaves_cuda_tensors_alone(mode, enabled):
    def fn(x):
        with torch.autocast("cpu", enabled=enabled):
            return x @ x

    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", HALF, enabled=not enabled):
        assert fb.compile(fn, fb.CompileOptions(mode=mode))(x).dtype == fn(x).dtype
        assert fb.explain(fn, x).python is None


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["jax", "export", "dynamo"])
def test_values_on_cuda(mode):
    def everything(x):
        return {name: fn(x) for name, (fn, _) in CASES.items() if name != "sum with a dtype"}

    x = torch.full((2, 2), 141.0, device="cuda")
    with torch.autocast("cuda", HALF):
        expected, found = everything(x), fb.compile(everything, fb.CompileOptions(mode=mode))(x)
    assert all(y.isfinite().all() for y in expected.values())
    assert_same(found, expected, rtol=2e-2, atol=1e-3)


@pytest.mark.gpu
def test_result_dtypes_on_torchs_lists():
    owners = {"torch": torch, "nn": torch._C._nn, "linalg": torch._C._linalg, "methods": torch.Tensor}
    lists, compared = vars(AutocastTestLists(torch.device("cuda"))), 0
    for group in (group for group in lists if group.partition("_")[0] in owners):
        for name, args, *rest in lists[group]:
            if name.startswith(("cudnn", "_thnn", "equal")):
                continue  # Only torch's own CUDA code calls the first two, and the last gives no tensor.
            args = ("ij,jk", *rest[0]) if name == "einsum" else args
            op, kwargs = (
                getattr(owners[group.partition("_")[0]], name),
                next((x for x in rest if type(x) is dict), {}),
            )

            def stop(*args, op=op, kwargs=kwargs):
                raise LookupError([x.dtype for x in trees.flatten(op(*args, **kwargs))[0]])

            found = []
            for fn in (stop, fb.compile(stop)):
                with torch.autocast("cuda", HALF), pytest.raises(LookupError) as stopped:
                    fn(*args)
                found.append(stopped.value.args)
            assert found[0] == found[1], name
            compared += 1
    assert compared > 100
    with torch.autocast("cuda"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        fb.compile(F.binary_cross_entropy)(*torch.rand(2, 3, device="cuda"))

import pytest
import torch

import flaxbridge as fb
from tests.compare import assert_same
from tests.routes import Calling


def with_views(x, w):
    h = (x * w).T
    return x[1:, ::2], x.detach().T, h, h.T.view(-1)[2:], h[0], h[0].clone()


@pytest.mark.parametrize("device", ["cpu", "jax", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["jax", "export", "dynamo"])
def test_a_write_to_a_result_reaches_what_it_is_a_view_of(mode, device):
    def use(fn, device):
        x, w = fb.default_env().to_xla(given) if device == "jax" else (t.to(device) for t in given)
        x, w = x.clone(), w.detach().requires_grad_()
        results = fn(x, w)
        sum((y * y).sum() for y in results).backward()
        with torch.no_grad():
            for i in (0, 1, 2, 4, 5):
                results[i].add_(i + 1)
        return x, w.grad, results[:3], results[4:]

    given = torch.randn(3, 4), torch.randn(4)
    compiled = fb.compile(Calling(with_views), fb.CompileOptions(mode=mode))
    for _ in range(2):
        assert_same(use(compiled, device), use(with_views, "cpu"))


def test_two_views_of_a_tensor_that_is_not_returned():
    def siblings(x):
        h = x * 2
        return h[0], h[:, 0]

    def use(fn):
        x = torch.arange(6.0).reshape(2, 3).requires_grad_()
        row, column = fn(x)
        row.mul_(3)
        (row.sum() + column.square().sum()).backward()
        return row, column, x.grad

    assert_same(use(fb.compile(siblings)), use(siblings))


def with_strides(x, w):
    image = torch.nn.functional.conv2d(x.contiguous(memory_format=torch.channels_last), w)
    image = torch.nn.functional.batch_norm(
        image, torch.zeros_like(w[:, 0, 0, 0]), w.new_ones(len(w)), eps=3.0
    )
    return image, image[0], (x * w.sum()).mT, x.detach().sum(1, keepdim=True).expand(x.shape).mT


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["jax", "export"])
def test_results_have_torchs_strides(mode, device):
    def use(fn):
        w = given[1].clone().requires_grad_()
        results = fn(given[0], w)
        sum(y.square().sum() for y in results).backward()
        for y in results:
            y.detach().contiguous().add_(1)  # It writes to a copy.
        results[3][0, 0].add_(2)
        return results, [y.stride() for y in results], w.grad

    given = torch.randint(3, (2, 3, 4, 5), device=device).float(), torch.ones(6, 3, 1, 1, device=device)
    assert_same(
        use(fast := fb.compile(Calling(with_strides), fb.CompileOptions(mode=mode))), use(with_strides)
    )
    with torch.no_grad():
        image = fast(*given)[0]
    assert image.add_(torch.ones((), device=device, requires_grad=True)).requires_grad

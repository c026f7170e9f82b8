"""Functions and layers of one input whose sizes are dynamic."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def written(x, write):
    y = x.clone()
    write(y)
    return y


def heads(x):
    return x.view(*x.shape[:2], 2, -1).transpose(1, 2)


def square(x):
    return x @ x.mT


def ids(x):
    return (x.abs() * 100).long() % 4


# On (batch, length, 4), with both dynamic.
SEQUENCES = {
    "linear": lambda: nn.Linear(4, 3),
    "layer_norm": lambda: nn.LayerNorm(4),
    "rms_norm": lambda: nn.RMSNorm(4),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "embedding": lambda: lambda x: F.embedding(ids(x), torch.arange(12.0).view(4, 3)),
    "conv1d": lambda: (
        lambda x: F.conv1d(x.mT, torch.arange(24.0).view(2, 4, 3), padding=2)[..., : x.shape[1]]
    ),
    "attention": lambda: (
        lambda x: (
            F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True)
            .transpose(1, 2)
            .contiguous()
            .view(x.shape)
        )
    ),
    "masked_attention": lambda: (
        lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3, (square(x) > 0)[:, None])
    ),
    "activations": lambda: (
        lambda x: F.gelu(x) + F.silu(x) + F.glu(x, -1).sum() + x.softmax(1) + x.log_softmax(0)
    ),
    "reductions": lambda: (
        lambda x: (
            x.mean(1),
            x.sum(0),
            x.amax(1),
            x.norm(dim=1),
            x.logsumexp(1),
            (x > 0).any(1),
            x.mean(),
        )
    ),
    "statistics": lambda: lambda x: (x.var(1), x.std((1, 2), correction=0), F.normalize(x, dim=1)),
    "extremes": lambda: lambda x: (*x.max(1), x.argmin(1), x.argmax()),
    "scans": lambda: lambda x: (x.cumsum(1), (x > 0).cumsum(1)),
    "products": lambda: lambda x: (x.prod(1), x.cumprod(1)),
    "sort": lambda: lambda x: (*x.sort(1), *x.topk(2, -1)),
    "topk": lambda: lambda x: tuple(x.topk(2, 1)),
    "slices": lambda: (
        lambda x: (x[:, 1:], x[:, :-1], x[:, -1], x[0], x[:, ::2], x[:, -2:], x[:, :2], x[:, 1])
    ),
    "halves": lambda: lambda x: (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]),
    "chunks": lambda: lambda x: x.chunk(2, 1),
    "slice_writes": lambda: (
        lambda x: (
            written(x, lambda y: y[:, 1:].mul_(2)),
            written(x, lambda y: y[:, -1].zero_()),
            written(x, lambda y: y[..., ::2].add_(1)),
        )
    ),
    "view_writes": lambda: (
        lambda x: (
            written(x, lambda y: y.mT.add_(1)),
            written(x, lambda y: y.mT.reshape(-1).add_(1)),
            written(x, lambda y: y.view(-1).add_(1)),
        )
    ),
    "mask_writes": lambda: lambda x: written(x, lambda y: y.__setitem__(y > 0, 0.5)),
    "splits": lambda: (
        lambda x: (*x.chunk(2, -1), *x.split([1, 3], -1), *x.unbind(-1), *x.split([1, x.shape[1] - 1], 1))
    ),
    "joins": lambda: (
        lambda x: (torch.cat([x, x[:, :1], x], 1), torch.stack([x, x]), torch.cat([x, x]).flatten(0, 1))
    ),
    "repeats": lambda: (
        lambda x: (
            x.repeat(2, 2, 1),
            x.repeat_interleave(2, 1),
            x[:, :1].expand_as(x),
            x[:1].repeat(x.shape[0], 1, 1),
        )
    ),
    "reorders": lambda: lambda x: (x.flip(1), x.roll(1, 1), x.permute(2, 0, 1).reshape(4, -1)),
    "padding": lambda: (
        lambda x: (F.pad(x, (0, 0, 1, 2)), F.pad(x, (0, 0, 0, x.shape[1])), F.pad(x, (0, 0, 1, -1)))
    ),
    "unfold": lambda: lambda x: x.unfold(1, 2, 1),
    "sizes_as_numbers": lambda: (
        lambda x: (
            x / x.shape[1],
            x * x.shape[1] ** -0.5,
            x + x.shape[0],
            x.new_full((2,), x.shape[1]),
            x / torch.sym_sqrt(x.shape[1]),
            x.clamp(max=x.shape[0]),
            ids(x) < x.shape[1],
        )
    ),
    "ranges": lambda: (
        lambda x: (
            torch.arange(x.shape[1]),
            torch.arange(x.shape[1], 2 * x.shape[1]),
            torch.arange(0, x.shape[1], 2.0),
            torch.arange(x.shape[1] - 1, -1, -1),
        )
    ),
    "triangles": lambda: (
        lambda x: (
            square(x).tril(),
            torch.full((x.shape[1],) * 2, -math.inf).triu(1),
            square(x) * torch.eye(x.shape[1]),
            square(x).diagonal(0, 1, 2),
        )
    ),
    "einsum": lambda: (
        lambda x: (torch.einsum("bld,bmd->blm", x, x), torch.baddbmm(square(x), x, x.mT), x.mT @ x)
    ),
    "gathers": lambda: (
        lambda x: (
            x.gather(2, ids(x)),
            x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
            x.index_select(1, torch.arange(x.shape[1]).flip(0)),
            x.gather(1, x.argsort(1)),
        )
    ),
    "scatters": lambda: (
        lambda x: (
            x.scatter_add(2, ids(x), x),
            F.one_hot(ids(x), 4),
            x.index_add(1, torch.arange(x.shape[1]), x),
        )
    ),
    "where": lambda: (
        lambda x: (torch.where(x > 0, x, 0), x.masked_fill(x < 0, 1), x.to(torch.int32), torch.ones_like(x))
    ),
    "losses": lambda: (
        lambda x: (
            F.cross_entropy(x.flatten(0, 1), ids(x)[..., 0].flatten()),
            F.mse_loss(x, x.sin()),
            F.binary_cross_entropy_with_logits(x, x.sigmoid()),
            F.cosine_similarity(x, x.cos(), -1),
        )
    ),
    "shifted_loss": lambda: lambda x: F.cross_entropy(x[:, :-1].reshape(-1, 4), ids(x)[:, 1:, 0].reshape(-1)),
    "complex": lambda: lambda x: torch.view_as_real(torch.view_as_complex(x.view(*x.shape[:2], 2, 2)) * 1j),
    "fft": lambda: lambda x: torch.fft.rfft(x).abs(),
    "distances": lambda: lambda x: torch.cdist(x, x[:, :1] + 1),
}

# On (batch, 4, height, width), with all three dynamic.
IMAGES = {
    "conv": lambda: nn.Conv2d(4, 2, 3),
    "strided_convs": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.Conv2d(4, 2, 3, 2, 1), nn.Flatten(2)
    ),
    "transposed_conv": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm2d(4),
    "max_pool": lambda: nn.MaxPool2d(2),
    "padded_max_pool": lambda: nn.MaxPool2d(3, 2, 1),
    # On even sizes, since torch 2.11 exports it for its example's parity only.
    "ceil_max_pool": lambda: (
        lambda x: F.max_pool2d(torch.cat([x, -x], 2).repeat(1, 1, 1, 2), 3, 2, ceil_mode=True)
    ),
    "avg_pool": lambda: nn.AvgPool2d(3, 2, 1),
    "global_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "channels_last_pool": lambda: lambda x: F.adaptive_avg_pool1d(x.flatten(2).mT.contiguous().mT, 1),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d(3),
    "adaptive_max_pool": lambda: nn.AdaptiveMaxPool2d(1),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "resize": lambda: nn.Upsample((5, 6), mode="bicubic"),
    "skip": lambda: lambda x: x + F.interpolate(F.avg_pool2d(x, 2), x.shape[2:]),
    "reflection": lambda: nn.ReflectionPad2d(2),
    "replication": lambda: nn.ReplicationPad2d(1),
    "circular": lambda: nn.CircularPad2d(1),
    "pixel_shuffle": lambda: nn.PixelShuffle(2),
    "patches": lambda: nn.Unfold(2),
    "grid_sample": lambda: (
        lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)
    ),
}

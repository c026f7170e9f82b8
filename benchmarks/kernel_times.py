"""Where a step's time goes on the card, by torch's profiler or by JAX's."""

import collections
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

# A kernel is of the first kind that matches its name.
KINDS = {
    "attention": r"flash|fmha|sdpa|^(output|query_gradient|key_gradients)$",
    "products": r"nvjet|gemm|cutlass|xmma|cublas|splitK|convolve|[dw]grad",
    "the rest": "",
}


def _of_torch(step: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        float(step())
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            yield event.name, event.device_time_total / 1e3


def _of_jax(step: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            float(step())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
        for line in (line for plane in data.planes if "GPU" in plane.name for line in plane.lines):
            if "Stream" in line.name:
                yield from ((event.name, event.duration_ns / 1e6) for event in line.events)


def kernel_times(step: Callable[[], Any], in_torch: bool) -> dict[str, float]:
    """Each kernel's milliseconds in one step."""
    times: collections.Counter[str] = collections.Counter()
    for name, ms in (_of_torch if in_torch else _of_jax)(step):
        times[name] += ms
    return dict(times.most_common())


def by_kind(times: dict[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for name, ms in times.items():
        totals[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += ms
    return totals

"""`from_pretrained`: a Hugging Face model as an NNX module."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from flaxbridge.base import arrays, dtypes, trees, versions
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.dispatch import calls
from flaxbridge.generation import generate
from flaxbridge.nn import pretrained_files
from flaxbridge.nn.torch_first_values import for_members, params_stream, refused
from flaxbridge.nn.torch_in_nnx import TYPES, TorchToNNX
from flaxbridge.nn.torch_state import Arrays, TorchModel, like
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor import meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor
from flaxbridge.train import placement, sharding

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_WEIGHTS = "model.safetensors", "model.safetensors.index.json"


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    mesh: Mesh | None = None,
    rules: sharding.Rules | None = None,
    dtype: Any = None,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> PretrainedModel:
    """A Hugging Face model from the hub or from a folder, as an NNX module in evaluation mode.

    Each device's part of a weight is read straight from the safetensors files. No code from them is run.

    Args:
        auto_class: such as `transformers.AutoModelForSequenceClassification`, or a model's own class. By default
            it is the class that the config names.
        mesh, rules: split the weights as in `train.shard_module`. By default the mesh is that of `jax.set_mesh`.
        dtype: JAX's or torch's. By default it is the checkpoint's.
        rngs: for dropout, and for weights that the files lack, such as a new head's.
        options: settings of the config, such as `num_labels`, and of the hub, such as `revision` and `token`.

    Example:
        model = from_pretrained("distilbert/distilgpt2", rngs=nnx.Rngs(0))
        loss = model(ids, labels=ids).loss
    """
    with jax_core.eagerly():
        mesh = (
            jax.sharding.get_mesh() if mesh is None and not jax.sharding.get_abstract_mesh().empty else mesh
        )
        if rules is not None and mesh is None:
            raise ValueError("`rules` split the weights over a mesh. Pass `mesh` too.")
    key = None if (stream := params_stream(rngs)) is None else stream()
    seeded = _seeded(key, mesh)
    with jax_core.eagerly():
        with seeded:
            module, new = _load(os.fspath(name_or_path), auto_class, dtype, options)
        state = ModuleState(module)
        specs = {} if mesh is None else sharding.specs_for(state, mesh, rules)
        values = {
            name: _place(x, None if mesh is None else NamedSharding(mesh, specs[name]))
            for name, x in state.tensors().items()
        }
        for entry in state.entries.values():
            entry.put(
                like(entry.tensor, torch.empty(entry.tensor.shape, dtype=entry.tensor.dtype, device="meta"))
            )
    if drawn := {name: values[name] for name in sorted(new & values.keys())}:
        error = ValueError(
            f"The files lack {', '.join(drawn)}, which all members of this vmap would share. Pass "
            "rngs=nnx.Rngs(dropout=key), and then replace those layers with NNX layers."
        )
        values |= for_members(key, drawn, lambda _: refused(error, drawn))
    variables = {}
    for name, collection in TorchModel(module, "from_pretrained").collections().items():
        # Flax would lay the array out once more, for which it needs `jax.set_mesh`.
        metadata: Any = {"out_sharding": tuple(specs[name]), "eager_sharding": False} if specs else {}
        variables[name] = TYPES[collection](values[name], **metadata)
    return PretrainedModel(module, variables, rngs)


@contextlib.contextmanager
def _torch_seed(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(seed)
        yield


def _seeded(key: Any, mesh: Any) -> contextlib.AbstractContextManager[None]:
    """Transformers draws the weights that the files lack. All processes must get the same ones."""
    with jax_core.eagerly():
        if key is None or isinstance(key, jax.core.Tracer):
            if not getattr(mesh, "is_multi_process", False):
                return contextlib.nullcontext()
            key = placement.common_key(mesh)
        return _torch_seed(int(jax.random.bits(key, dtype=np.uint32)))


def _load(name: str, auto_class: Any, dtype: Any, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """The torch model, and the names of the weights that its files lack."""
    transformers = versions.require("transformers")
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    cls = _model_class(transformers, name, auto_class, hub)
    config, options = cls.config_class.from_pretrained(name, return_unused_kwargs=True, **hub, **options)
    if unknown := sorted(options.keys() - {"name_or_path", *_HUB_OPTIONS}):
        raise TypeError(f"{', '.join(unknown)}: no setting of {type(config).__name__}, nor of the hub.")
    if getattr(config, "quantization_config", None):
        raise NotImplementedError(f"{name} is quantized. Load the model that it was made from.")
    dtype = (
        "auto" if dtype is None else dtype if isinstance(dtype, torch.dtype) else dtypes.torch_dtype(dtype)
    )
    given = {"config": config, "dtype": dtype, "trust_remote_code": False, "output_loading_info": True}

    def fetch(file: str) -> str | None:
        return transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)

    if fetch("adapter_config.json"):
        raise NotImplementedError(f"{name} holds a PEFT adapter. Save its merge_and_unload(), and load that.")
    if not (files := _weight_files(config, fetch)):  # Other formats can only be read whole.
        module, report = cls.from_pretrained(name, **given, **hub)
        return module, set(report["missing_keys"])
    saved = {key: x for file in files for key, x in pretrained_files.open_file(file).items()}
    module, report = cls.from_pretrained(None, state_dict=saved, **given)
    module.name_or_path = module.config.name_or_path = name
    if module.can_generate():
        old = (
            {}
            if fetch("generation_config.json")
            else {"config_file_name": "config.json", "_from_model_config": True}
        )
        module.generation_config = transformers.GenerationConfig.from_pretrained(name, **old, **hub)
    return module, set(report["missing_keys"])


def _model_class(transformers: Any, name: str, auto_class: Any, hub: dict[str, Any]) -> Any:
    def is_model(cls: Any) -> bool:
        return isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)

    if is_model(auto_class):
        return auto_class
    if auto_class is not None and not hasattr(auto_class, "from_config"):
        raise TypeError(
            f"`auto_class` is a class such as transformers.AutoModelForCausalLM, not {auto_class!r}."
        )
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    if auto_class is not None or not config.architectures:
        with torch.device("meta"):
            return type((auto_class or transformers.AutoModel).from_config(config, trust_remote_code=False))
    if not is_model(cls := getattr(transformers, config.architectures[0], None)):
        raise ValueError(
            f"The config names the class {config.architectures[0]}, which transformers lacks. Pass auto_class, "
            "such as transformers.AutoModelForCausalLM."
        )
    return cls


def _weight_files(config: Any, fetch: Callable[[str], str | None]) -> list[str]:
    named = getattr(config, "transformers_weights", None)
    if getattr(type(config), "extra_files", None):
        return []
    if (file := next(filter(None, map(fetch, [_inside(named)] if named else _WEIGHTS)), None)) is None:
        return []
    if not file.endswith(".json"):
        return [file]
    shards = {
        x: fetch(_inside(x)) for x in sorted(set(json.loads(Path(file).read_bytes())["weight_map"].values()))
    }
    if missing := [name for name, path in shards.items() if path is None]:
        raise FileNotFoundError(f"{file} lists {', '.join(missing)}, which can't be found.")
    return list(filter(None, shards.values()))


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"The model names the file {name}, which is outside its folder.")
    return name


def _place(tensor: torch.Tensor, where: NamedSharding | None) -> jax.Array:
    def part(box: Any, devices: list[Any]) -> list[jax.Array]:
        with torch_modes.plain_torch():
            host = arrays.to_numpy(dtypes.narrow(pretrained_files.read(tensor, box)))
        # Waiting frees the host's copy before the next one is read.
        return jax.block_until_ready([jax.device_put(host, device) for device in devices])

    if where is None:
        with context.environment.placing():
            return part(None, [None])[0]
    holders: dict[str, tuple[Any, list[Any]]] = {}
    for device, box in where.addressable_devices_indices_map(tuple(tensor.shape)).items():
        holders.setdefault(repr(box), (box, []))[1].append(device)
    parts = [x for box, devices in holders.values() for x in part(box, devices)]
    return jax.make_array_from_single_device_arrays(tuple(tensor.shape), where, parts)


class PretrainedModel(TorchToNNX):
    """What `from_pretrained` gives: a `TorchToNNX` layer whose torch module holds no weights of its own."""

    def __init__(self, module: torch.nn.Module, variables: dict[str, nnx.Variable], rngs: Any) -> None:
        self._wrap_module(module, rngs, variables)

    def _array_for(self, variable: nnx.Variable) -> jax.Array:
        return meshes.gathered_if_vector(variable[...])

    @contextlib.contextmanager
    def _placing(self, arrays: Arrays, arguments: Any) -> Iterator[None]:
        """A traced array shows its mesh, but not how Auto axes split it. So their names decide, as in a step."""
        env, found = context.environment, (jax.typeof(x).sharding.mesh for x in arrays.values())
        mesh: Any = next((x for x in found if x.auto_axes and not x.manual_axes), None)
        shape = next((x.shape for x in trees.flatten(arguments, calls.is_argument)[0] if x.ndim), None)
        with contextlib.ExitStack() as stack:
            if mesh is not None and shape is not None and jax_core.staging_trace() is not None:
                stack.enter_context(env.override_property(mesh=env.mesh or mesh))
                stack.enter_context(meshes.batch_of(shape[0], placement.batch_sharding(mesh, shape)))
            yield

    @contextlib.contextmanager
    def _as_torch(self, convert: Callable[[jax.Array], torch.Tensor]) -> Iterator[Any]:
        """The torch module, in which this thread sees today's values."""
        if context.tracing():
            raise RuntimeError("Call generate and save_pretrained outside nnx.jit and other transformations.")
        values, state = self._plain_arrays(), ModuleState(self._torch.module)
        with meshes.readable(list(values.values())) as found:
            pairs = zip(values, map(convert, found), strict=True)
            with state.replaced({n: like(state.entries[n].tensor, x) for n, x in pairs}, training=False):
                yield state.module

    def generate(self, input_ids: Any = None, attention_mask: Any = None, **options: Any) -> Any:
        """`flaxbridge.generate` on today's variables and without dropout. It takes and gives arrays."""
        given = trees.map_leaves(_as_ids, (input_ids, attention_mask, options), calls.is_argument)
        with self._as_torch(Tensor.wrap) as module:
            result = generate(module, *given[:2], **given[2])
        return trees.map_leaves(_as_array, result, trees.is_tensor)

    def save_pretrained(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Writes a folder that transformers loads. `options` go to its `save_pretrained`.

        With several processes, all must call it, and the first one writes.
        """
        if os.path.isfile(path):  # Transformers would only log this.
            raise NotADirectoryError(f"{path} is a file. save_pretrained writes a folder.")
        with self._as_torch(_gathered) as module:
            if jax.process_index() == 0:
                module.save_pretrained(path, **options)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("save_pretrained")


def _as_ids(array: Any) -> torch.Tensor:
    tensor = arrays.from_numpy(np.asarray(array))
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _as_array(tensor: torch.Tensor) -> jax.Array:
    return jax.numpy.asarray(arrays.to_numpy(dtypes.narrow(tensor.detach().cpu())))


def _gathered(array: jax.Array) -> torch.Tensor:
    whole = array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True)
    return arrays.from_numpy(np.asarray(whole))

"""Safetensors files of tensors and models on the jax device are those of plain torch, byte for byte."""

import contextlib
import copy
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_file, save_model

import flaxbridge as fb
from tests.compare import assert_same
from tests.small_modules import tied_pair


def assert_same_files(save, plain, moved, folder):
    for name, thing in (("plain", plain), ("moved", moved)):
        (folder / name).mkdir()
        save(thing, folder / name)
    expected, found = (
        {p.name: p.read_bytes() for p in (folder / name).iterdir()} for name in ("plain", "moved")
    )
    assert found == expected and any(name.endswith(".safetensors") for name in found)
    return found


def to_file(tensors, folder):
    save_file(tensors, folder / "x.safetensors")


def on_jax(model):
    return fb.default_env().to_xla(copy.deepcopy(model))


@pytest.mark.parametrize("block", [contextlib.nullcontext, fb.default_env], ids=["outside", "inside"])
def test_save_file(block, tmp_path):
    def tensors(x):
        kinds = torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn
        rest = {"head": x[:2], "tail": x[2:], "empty": x.new_zeros(0, 3), "number": x.sum().round()}
        return {str(dtype): x.to(dtype) for dtype in kinds} | rest

    x = torch.randn(4, 3) * 9
    moved = tensors(on_jax(x))
    with block():
        assert_same_files(to_file, tensors(x), moved, tmp_path)


def test_shared_memory_is_refused_as_in_torch(tmp_path, env):
    x = torch.ones(4, device="jax")
    with pytest.raises(RuntimeError, match="Some tensors share memory"):
        to_file({"all": x, "part": x[1:]}, tmp_path)


def test_a_second_save_has_the_new_values(tmp_path, env):
    x = torch.ones(4, device="jax")
    to_file({"x": x}, tmp_path)
    x.mul_(2)
    assert_same_files(to_file, {"x": x.cpu()}, {"x": x}, tmp_path)
    assert vars(pickle.loads(pickle.dumps(x))) == {}


def test_save_model_and_load_model_with_tied_weights(tmp_path):
    model, other = tied_pair(), on_jax(tied_pair())
    moved = on_jax(model)
    assert_same_files(lambda m, folder: save_model(m, folder / "x.safetensors"), model, moved, tmp_path)
    assert all(p._view.storage.host_memory() is None for p in moved.parameters())  # The copies are gone.
    load_model(other, tmp_path / "moved/x.safetensors")
    assert_same(other.state_dict(), model.state_dict())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    return get_peft_model(llama(), config)


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks)


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        pytest.param(llama, torch.float32, {}, marks=pytest.mark.slow),
        (llama, torch.bfloat16, {"max_shard_size": "3KB"}),
        pytest.param(lora, torch.bfloat16, {}, marks=pytest.mark.slow),
        pytest.param(unet, torch.float32, {}, marks=pytest.mark.slow),
        pytest.param(unet, torch.bfloat16, {"max_shard_size": "9KB"}, marks=pytest.mark.slow),
    ],
)
def test_save_pretrained(make, dtype, options, tmp_path):
    model = make().to(dtype)
    files = assert_same_files(
        lambda m, path: m.save_pretrained(path, **options), model, on_jax(model), tmp_path
    )
    assert any(name.endswith("index.json") for name in files) == bool(options)


@pytest.mark.slow
def test_save_pretrained_of_a_compiled_and_sharded_model(tmp_path):
    from tests.meshes import make_mesh

    model = llama()
    moved = fb.train.shard_module(copy.deepcopy(model), make_mesh(fsdp=4))
    with fb.default_env():
        assert_same_files(lambda m, path: m.save_pretrained(path), model, fb.compile(moved), tmp_path)

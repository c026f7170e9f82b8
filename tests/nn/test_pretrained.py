"""`from_pretrained` against plain transformers."""

import json

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from jax.sharding import PartitionSpec as P

import flaxbridge as fb
from flaxbridge.nn import from_pretrained, pretrained_files
from tests.checkpoint.test_pretrained import MODELS, TEXT
from tests.compare import assert_same, gradients_of
from tests.meshes import AXIS_TYPES, make_mesh, sharded

pytestmark = pytest.mark.usefixtures("full_precision")
SIZES = MODELS | {"LlamaForCausalLM": TEXT | {"tie_word_embeddings": True, "initializer_range": 0.5}}
IDS = torch.randint(3, 16, (4, 6), generator=torch.Generator().manual_seed(0))


def saved(folder, name="LlamaForCausalLM", **changes):
    cls = getattr(transformers, name)
    cls(cls.config_class(**SIZES[name] | changes)).save_pretrained(folder, max_shard_size="2KB")
    return cls.from_pretrained(folder)


def variables(model):
    return {".".join(path): x[...] for path, x in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))}


def tensors(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(SIZES, key=lambda name: "Mixtral" not in name))
def test_it_loads_and_saves_what_transformers_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pretrained_files, "_BYTES_PER_MAPPING", 100)
    cls = type(saved(tmp_path / "a", name))
    expected = cls.from_pretrained(tmp_path / "a", dtype=torch.bfloat16)
    model = from_pretrained(tmp_path / "a", mesh=make_mesh(fsdp=2, tp=2), dtype=jnp.bfloat16)
    assert_same(variables(model), tensors(expected), rtol=0, atol=0)
    assert all(
        x[...].addressable_data(0).size < x.size
        for x in jax.tree.leaves(nnx.state(model, nnx.Param), is_leaf=nnx.is_data)
        if x.ndim > 1 and x.size > 8
    )
    model.save_pretrained(tmp_path / "b"), expected.save_pretrained(tmp_path / "c")
    assert_same(
        *(safetensors.torch.load_file(tmp_path / x / "model.safetensors") for x in "bc"), rtol=0, atol=0
    )
    assert_same(tensors(cls.from_pretrained(tmp_path / "b")), tensors(expected), rtol=0, atol=0)


@nnx.jit
def step(model, optimizer, ids):
    def loss_of(model):
        return nnx.remat(lambda model: model(ids, labels=ids).loss)(model)

    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.slow
@AXIS_TYPES
def test_it_trains_on_a_mesh_and_resumes(tmp_path, axis_type):
    plain, mesh = saved(tmp_path / "model"), make_mesh(axis_type, fsdp=2, tp=2)
    sgd, ids = torch.optim.SGD(plain.parameters(), 0.1, 0.9), sharded(fb.to_jax(IDS), mesh, P("fsdp"))

    def start():
        model = from_pretrained(
            tmp_path / "model", mesh=mesh, rules={"up_proj": P("tp", "fsdp")}, rngs=nnx.Rngs(0)
        )
        model.train()
        return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    with jax.set_mesh(mesh), ocp.CheckpointManager(tmp_path / "run") as manager:
        run = start()
        assert nnx.get_partition_spec(nnx.state(run[0].model.layers[0].mlp))["up_proj"][
            "weight"
        ].get_value() == P("tp", "fsdp")
        losses = [step(*run, ids)]
        manager.save(1, args=ocp.args.StandardSave(nnx.state(run)))
        manager.wait_until_finished()
        graph, abstract = nnx.get_abstract_model(start, mesh)
        model, optimizer = nnx.merge(graph, manager.restore(1, args=ocp.args.StandardRestore(abstract)))
        losses.append(step(model, optimizer, ids))
    for loss in losses:
        sgd.zero_grad()
        (expected := plain(IDS, labels=IDS).loss).backward()
        sgd.step()
        assert_same(loss, expected)
    assert_same(variables(model), tensors(plain))
    assert model.model.layers[0].mlp.up_proj.weight[...].addressable_data(0).shape == (6, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("on_mesh", [False, True])
def test_lora_trains_generates_and_is_saved_merged(tmp_path, name, on_mesh):
    plain = saved(tmp_path / "a", name)
    plain.generation_config.update(repetition_penalty=1.5, eos_token_id=None)
    plain.save_pretrained(tmp_path / "a")
    model = from_pretrained(tmp_path / "a", mesh=make_mesh(fsdp=4) if on_mesh else None, rngs=nnx.Rngs(0))
    model.gradient_checkpointing_enable()
    ids, before = fb.to_jax(IDS), variables(model)
    assert_same(model.generate(ids[:, :3], max_new_tokens=4), plain.generate(IDS[:, :3], max_new_tokens=4))
    if name == "GPT2LMHeadModel":
        mlp = model.transformer.h[0].mlp
        mlp.c_fc = adapter = nnx.LoRA(mlp.c_fc.nx, 2, mlp.c_fc.nf, base_module=mlp.c_fc, rngs=nnx.Rngs(0))
    else:
        mlp = model.model.layers[0].mlp
        mlp.up_proj = adapter = nnx.LoRA(8, 2, 12, base_module=mlp.up_proj, rngs=nnx.Rngs(0))
    model.train()
    optimizer = nnx.Optimizer(model, optax.adam(0.3), wrt=nnx.LoRAParam)
    for _ in range(2):
        step(model, optimizer, ids)
    model.eval()
    assert adapter.lora_b[...].any()
    assert_same(
        [x for n, x in variables(model).items() if "lora" not in n], list(before.values()), rtol=0, atol=0
    )
    model.save_pretrained(tmp_path / "b")
    tuned = type(plain).from_pretrained(tmp_path / "b")
    assert not torch.allclose(tuned(IDS).logits, plain(IDS).logits, atol=1e-3)
    assert_same(nnx.jit(lambda model: model(ids).logits)(model), tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert_same(model.generate(ids[:, :3], max_new_tokens=4), tuned.generate(IDS[:, :3], max_new_tokens=4))


@pytest.mark.slow
def test_generate_takes_embeddings_and_gives_scores(tmp_path):
    plain, embeddings = saved(tmp_path), torch.randn(2, 3, 8)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_scores": True}
    found = from_pretrained(tmp_path).generate(inputs_embeds=fb.to_jax(embeddings), **options)
    expected = plain.generate(inputs_embeds=embeddings, **options)
    assert isinstance(found.scores[0], jax.Array)
    assert_same([found.sequences, found.scores], [expected.sequences, expected.scores], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_normalised_weight_loads_but_a_write_that_counts_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (3,)}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embedding_groups=2)
    (plain := transformers.Wav2Vec2Model(config)).save_pretrained(tmp_path)
    assert_same(variables(from_pretrained(tmp_path)), tensors(plain), rtol=0, atol=0)
    weight = pretrained_files.open_file(str(tmp_path / "model.safetensors"))["masked_spec_embed"]
    (cast := weight.double())[:2].zero_()
    for use in (weight.zero_, lambda: pretrained_files.read(cast)):
        with pytest.raises(NotImplementedError, match="writes to a weight"):
            use()


def test_a_new_head_is_drawn_from_rngs(tmp_path):
    plain, state = saved(tmp_path), torch.get_rng_state()
    options = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    a, b, c = (from_pretrained(tmp_path, rngs=nnx.Rngs(seed), **options) for seed in (0, 0, 1))
    assert a.config.num_labels == 3 and a.score.weight.shape == (3, 8) and a.deterministic
    assert (a.score.weight[...] == b.score.weight[...]).all() and (
        a.score.weight[...] != c.score.weight[...]
    ).all()
    assert_same(variables(a.model), tensors(plain.model))
    assert torch.equal(state, torch.get_rng_state())
    assert_same(tensors(a.to_torch().model), tensors(plain.model))


@pytest.mark.slow
def test_an_ensemble_shares_what_is_loaded_and_refuses_to_share_a_new_head(tmp_path):
    plain, keys = saved(tmp_path), jax.random.split(jax.random.key(0), 2)
    members = nnx.vmap(lambda key: from_pretrained(tmp_path, rngs=nnx.Rngs(key)))(keys)
    assert_same(members.model.embed_tokens.weight[1], plain.model.embed_tokens.weight)
    head = transformers.AutoModelForSequenceClassification
    with pytest.raises(ValueError, match=r"lack score\.weight, which all members"):
        nnx.vmap(lambda key: from_pretrained(tmp_path, auto_class=head, rngs=nnx.Rngs(key)))(keys)


def test_other_files_and_bad_input(tmp_path):
    plain = saved(tmp_path)
    with pytest.raises(TypeError, match="num_lables"):
        from_pretrained(tmp_path, num_lables=3)
    with pytest.raises(ValueError, match="Pass `mesh`"):
        from_pretrained(tmp_path, rules={"weight": P()})
    with pytest.raises(RuntimeError, match="mismatch"):
        from_pretrained(tmp_path, hidden_size=16)
    with pytest.raises(NotADirectoryError):
        from_pretrained(tmp_path).save_pretrained(tmp_path / "config.json")
    index = tmp_path / "model.safetensors.index.json"
    for name, error in (("gone.safetensors", FileNotFoundError), ("../model.safetensors", ValueError)):
        index.write_text(json.dumps({"weight_map": {"weight": name}}))
        with pytest.raises(error, match=name):
            from_pretrained(tmp_path)
    index.unlink()
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(variables(from_pretrained(tmp_path)), tensors(plain))
    plain.config.architectures = ["pipeline"]
    plain.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="names the class pipeline"):
        from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_model_from_the_hub():
    name, ids = "distilbert/distilgpt2", torch.tensor([[464, 3290, 318]])
    model, plain = from_pretrained(name), transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_same(variables(model), tensors(plain), rtol=0, atol=0)
    assert_same(model.generate(fb.to_jax(ids), max_new_tokens=5), plain.generate(ids, max_new_tokens=5))


@pytest.mark.slow
def test_the_loss_is_fused_and_the_logits_keep_their_gradient(tmp_path):
    plain, ids = saved(tmp_path), fb.to_jax(IDS)

    def loss(model, ids):
        out = model(ids, labels=ids)
        return out.loss + (out.logits**2).mean()

    lowered = nnx.jit(nnx.grad(loss)).lower(model := from_pretrained(tmp_path), ids)
    assert "kernel:linear_cross_entropy" in lowered.as_text(debug_info=True)
    loss(plain, IDS).backward()
    found = {".".join(path): x[...] for path, x in nnx.to_flat_state(lowered.compile()(model, ids))}
    assert_same(found, gradients_of(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_step_under_nnx_jit_does_the_work_of_make_train_step(tmp_path):
    """The vocabulary is so large that logits computed beside the fused loss would show."""
    plain, ids, sgd = saved(tmp_path, "GPT2LMHeadModel", vocab_size=1024), fb.to_jax(IDS), optax.sgd(0.1)
    jm, model = fb.JittableModule(plain), from_pretrained(tmp_path)
    ours = fb.train.make_train_step(
        lambda w, b, ids: jm.functional_call("forward", w, b, ids, labels=ids), lambda out, _: out.loss, sgd
    )
    weights, buffers = jm.jax_state()
    expected = ours.lower(weights, buffers, sgd.init(weights), ids, None).compile()

    @nnx.jit(donate_argnums=(0, 1))
    def train(model, optimizer, ids):
        loss, grads = nnx.value_and_grad(lambda model: model(ids, labels=ids).loss)(model)
        optimizer.update(model, grads)
        return loss

    found = train.lower(model, nnx.Optimizer(model, sgd, wrt=nnx.Param), ids).compile()
    assert found.cost_analysis()["flops"] <= 1.05 * expected.cost_analysis()["flops"]
    assert found.memory_analysis().alias_size_in_bytes >= sum(x.nbytes for x in weights.values())

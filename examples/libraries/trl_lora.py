"""TRL's SFTTrainer with LoRA on a compiled Llama. TRL's own loss runs as Python around the compiled backbone."""

import random
import tempfile

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import flaxbridge as fb

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


def make_tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def texts(count):
    draw = random.Random(count)
    rows = [" ".join(draw.choices(WORDS[2:], k=draw.randrange(4, 30))) for _ in range(count)]
    return datasets.Dataset.from_dict({"text": rows})


def train(compile, folder, steps, resume, adapters_first):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=len(WORDS)))
    lora = peft.LoraConfig(**LORA)
    arguments = trl.SFTConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        bf16=False,
        learning_rate=5e-2,
        lr_scheduler_type="constant",
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        compile(peft.get_peft_model(model, lora) if adapters_first else model),
        arguments,
        train_dataset=texts(24),
        eval_dataset=texts(8),
        processing_class=make_tokenizer(),
        peft_config=None if adapters_first else lora,
    )
    trainer.data_collator = fb.train.pad_to_buckets(trainer.data_collator)
    trainer.train(resume_from_checkpoint=resume)
    return [x[name] for x in trainer.state.log_history for name in ("loss", "eval_loss") if name in x]


def losses(compile=fb.compile, adapters_first=False):
    """The model may be compiled before or after it gets its adapters."""
    with tempfile.TemporaryDirectory() as folder:
        train(compile, folder, 3, False, adapters_first)
        return train(compile, folder, 6, True, adapters_first)


if __name__ == "__main__":
    print(losses())

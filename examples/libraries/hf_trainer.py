"""Hugging Face's Trainer on a compiled GPT-2: changing lengths, accumulation, checkpointing, evaluation, resuming."""

import tempfile

import torch
import transformers

import flaxbridge as fb


def examples(count):
    draw = torch.Generator().manual_seed(count)
    rows = [
        torch.randint(1, 32, (int(n),), generator=draw)
        for n in torch.randint(4, 30, (count,), generator=draw)
    ]
    return [{"input_ids": row} for row in rows]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def train(compile, folder, steps, resume):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        compile(transformers.GPT2LMHeadModel(config)),
        arguments,
        data_collator=fb.train.pad_to_buckets(collate),
        train_dataset=examples(24),
        eval_dataset=examples(8),
    )
    trainer.train(resume_from_checkpoint=resume)
    return [x[name] for x in trainer.state.log_history for name in ("loss", "eval_loss") if name in x]


def losses(compile=fb.compile):
    with tempfile.TemporaryDirectory() as folder:
        train(compile, folder, 3, resume=False)
        return train(compile, folder, 6, resume=True)


if __name__ == "__main__":
    print(losses())

"""`pad_to_buckets`."""

import collections
import pickle
import types

import numpy as np
import pytest
import torch
import transformers

from flaxbridge.train import pad_to_buckets

IDS = torch.arange(1, 11).view(2, 5)


def same(batch):
    return batch


def test_hugging_faces_keys_get_their_values_and_others_stay():
    given = {
        "input_ids": IDS,
        "labels": IDS,
        "attention_mask": IDS > 0,
        "pixel_values": torch.ones(2, 5),
        "n": 3,
    }
    batch = pad_to_buckets(same, buckets=[8, 4])(transformers.BatchEncoding(given))
    assert isinstance(batch, transformers.BatchEncoding) and list(batch) == list(given)
    assert batch["input_ids"][0].tolist() == [1, 2, 3, 4, 5, 0, 0, 0]
    assert batch["labels"][0].tolist() == [1, 2, 3, 4, 5, -100, -100, -100]
    assert batch["attention_mask"][0].tolist() == [True] * 5 + [False] * 3
    assert batch["pixel_values"] is given["pixel_values"] and batch["n"] == 3 and given["labels"] is IDS


@pytest.mark.parametrize(("length", "bucket"), [(0, 16), (16, 16), (17, 32), (1000, 1024), (1024, 1024)])
def test_default_buckets(length, bucket):
    assert pad_to_buckets(same)({"input_ids": np.ones((1, length), int)})["input_ids"].shape == (1, bucket)


class Collator:
    tokenizer = types.SimpleNamespace(pad_token_id=31)

    def __call__(self, batch):
        return batch


SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 31,
}
T5 = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}


@pytest.mark.parametrize(
    ("name", "config", "labels"),
    [
        ("GPT2LMHeadModel", SIZES, IDS),
        ("GPT2ForSequenceClassification", SIZES, torch.tensor([0, 1])),
        ("BertForMaskedLM", SIZES, IDS),
        ("BertForSequenceClassification", SIZES, torch.eye(2)),
        ("T5ForConditionalGeneration", T5, IDS[:, :3].clone()),
    ],
)
def test_the_loss_stays_as_it_was(name, config, labels):
    kind, batch = getattr(transformers, name), {"input_ids": IDS, "labels": labels}
    model, padded = kind(kind.config_class(**config)).eval(), pad_to_buckets(Collator())(batch)
    assert padded["input_ids"].shape == (2, 16)
    torch.testing.assert_close(model(**padded).loss, model(**batch).loss)


def test_tuples_and_lone_tensors_by_position():
    pair = collections.namedtuple("Pair", "x y")(torch.ones(2, 3, 4), torch.tensor([0, 1]))
    batch = pad_to_buckets(same, {0: -1.0}, [5])(pair)
    assert batch.x.shape == (2, 5, 4) and (batch.x[:, 3:] == -1).all() and batch.y is pair.y
    assert pad_to_buckets(same, {0: 7}, [6])(IDS)[:, -1].tolist() == [7, 7]


def test_none_leaves_an_entry_alone():
    batch = pad_to_buckets(same, {"labels": None, "attention_mask": None})({"input_ids": IDS, "labels": IDS})
    assert list(batch) == ["input_ids", "labels"] and batch["labels"] is IDS


def test_it_can_be_sent_to_a_worker_and_has_the_collators_attributes():
    collate = pickle.loads(pickle.dumps(pad_to_buckets(Collator())))
    assert collate.tokenizer.pad_token_id == 31 and collate({"input_ids": IDS})["input_ids"][0, -1] == 31


@pytest.mark.parametrize(
    ("options", "batch", "error", "message"),
    [
        ({"buckets": [4]}, {"input_ids": IDS}, ValueError, "length 5, and the largest bucket is 4"),
        ({}, (IDS, IDS), ValueError, "Say what to pad"),
        ({"pad_values": {"lables": 0}}, {"labels": IDS}, ValueError, r"names \['lables'\].*\['labels'\]"),
        ({"buckets": []}, None, ValueError, "positive lengths"),
        ({"buckets": [8.0]}, None, ValueError, "positive lengths"),
        ({"pad_values": 0}, None, TypeError, "maps a batch's keys"),
    ],
)
def test_bad_input(options, batch, error, message):
    with pytest.raises(error, match=message):
        pad_to_buckets(same, **options)(batch)

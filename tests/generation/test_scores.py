"""Each rule against the logits processor that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf

from flaxbridge.generation import scores
from tests.compare import assert_same

PROCESSORS = [
    hf.MinLengthLogitsProcessor(4, [1, 2]),
    hf.MinNewTokensLengthLogitsProcessor(2, 3, 1),
    hf.SuppressTokensLogitsProcessor([0, 5]),
    hf.SuppressTokensAtBeginLogitsProcessor([1, 3], 2),
    hf.ForcedBOSTokenLogitsProcessor(3),
    hf.ForcedEOSTokenLogitsProcessor(6, [2, 4]),
    hf.RepetitionPenaltyLogitsProcessor(1.5),
    hf.RepetitionPenaltyLogitsProcessor(0.5, prompt_ignore_length=1),
    *(hf.NoRepeatNGramLogitsProcessor(size) for size in (1, 2, 3)),
    hf.SequenceBiasLogitsProcessor({(1,): 2.0, (0, 1): -1.0, (2, 1, 4): 3.0}),
    hf.NoBadWordsLogitsProcessor([[3], [1, 0], [2]], eos_token_id=2),
    hf.TemperatureLogitsWarper(0.7),
    *(hf.TopKLogitsWarper(k) for k in (2, 50)),
    *(hf.TopPLogitsWarper(p) for p in (0.0, 0.7)),
    hf.MinPLogitsWarper(0.3),
    hf.LogitNormalization(),
]


@pytest.mark.parametrize("bits", [4, 1])
@pytest.mark.sampled
def test_the_search_finds_what_a_sort_does(bits):
    values = torch.cat(
        [10 * torch.randn(3, 60).half().float(), torch.tensor([[0.0, -0.0, -torch.inf]] * 3)], 1
    )
    search = jax.jit(
        lambda k: scores._quantile(jnp.asarray(values), jnp.ones(values.shape, int), 63 - k, bits)
    )
    for k in range(66):
        assert_same(search(k), values.topk(min(max(k, 1), 63)).values[:, -1:])


@pytest.mark.parametrize("p", [0.33, 0.0, 0.9])
@pytest.mark.sampled
def test_top_p_cuts_among_equal_scores_where_transformers_does(p):
    logits, warper = torch.randn(8, 200).round(), hf.TopPLogitsWarper(p)
    found = scores.apply([scores.translate(warper, np.arange(8))], jnp.asarray(logits), None)
    assert_same(jnp.sort(found), warper(None, logits).sort().values)


@pytest.mark.parametrize("processor", PROCESSORS, ids=lambda p: type(p).__name__)
def test_a_rule_gives_its_processors_scores(processor):
    tokens, logits = torch.randint(3, (16, 9)), torch.randn(16, 6)
    rule = scores.translate(processor, np.arange(16))

    @jax.jit
    def adjusted(length):
        return scores.apply([rule], jnp.asarray(logits), scores.History(jnp.asarray(tokens.int()), length))

    for length in (1, 2, 3, 4, 5, 8):
        assert_same(adjusted(length), processor(tokens[:, :length], logits.clone()))

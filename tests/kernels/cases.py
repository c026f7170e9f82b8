"""The sizes and options that every back end is tried with."""

import numpy as np

from tests.kernels.oracle import normal


def segments(*rows):
    ids = np.stack([np.repeat(np.arange(len(row)), row) for row in rows])
    return {"q_segment_ids": ids, "kv_segment_ids": ids}


def lengths(q, kv):
    return {"q_lengths": np.array(q), "kv_lengths": np.array(kv)}


HOLES = normal(3, 2, 1, 24, 24) > 0
HOLES[:, :, 5] = False

BLOCKS = np.kron(np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], bool), np.ones((64, 64), bool))[:150, :170]
SHUFFLED = np.random.default_rng(0).integers(0, 3, (2, 40))

# name: (sizes, options, the back ends that refuse it)
CASES = {
    "causal": ({"batch": 1, "q_len": 127, "dim": 64}, {"causal": True}, "ring"),
    "length_24_head_20": ({"dim": 20}, {"scale": 0.4}, ""),
    "length_1": ({"q_len": 1}, {"causal": True}, "cudnn ring"),
    "head_160_bias": ({"q_len": 50, "dim": 160}, {"bias": normal(4, 4, 50, 50), "causal": True}, "tpu"),
    "head_256": ({"batch": 1, "q_len": 70, "heads": 1, "dim": 256}, {}, ""),
    "grouped_narrow_values": ({"kv_heads": 2, "dim": 20, "v_dim": 12, "kv_len": 42}, {"causal": True}, ""),
    "one_kv_head_wide_values": ({"kv_heads": 1, "dim": 7, "v_dim": 24}, {}, ""),
    "negative_scale": ({"heads": 1}, {"scale": -0.3, "causal": True}, "cudnn"),
    "causal_more_queries": ({"q_len": 40, "kv_len": 18, "heads": 2}, {"causal": True}, ""),
    "bottom_right_window": ({"q_len": 20, "kv_len": 70}, {"causal": "bottom_right", "window": (9, 3)}, ""),
    "bottom_right_empty_rows": ({"q_len": 40, "kv_len": 18, "heads": 1}, {"causal": "bottom_right"}, ""),
    "decoding": ({"q_len": 1, "kv_len": 40}, {"causal": "bottom_right"}, "cudnn ring"),
    "left_window": ({"q_len": 150, "heads": 1}, {"window": (5, 0)}, ""),
    "window_past_the_keys": (
        {"q_len": 40, "kv_len": 18, "heads": 1},
        {"causal": True, "window": (3, None)},
        "",
    ),
    "two_sided_window": ({"q_len": 98, "heads": 1}, {"window": (17, 4)}, ""),
    "lengths": (
        {"batch": 4, "q_len": 40, "heads": 2},
        {"causal": True, **lengths([40, 7, 0, 30], [50, 20, 9, 0])},
        "",
    ),
    "kv_lengths_window": ({"heads": 1}, {"window": (2, 0), "kv_lengths": np.array([24, 6])}, ""),
    "q_lengths": ({"heads": 1}, {"q_lengths": np.array([3, 20])}, ""),
    "segments": ({"q_len": 40, "heads": 2}, {"causal": True, **segments([3, 20, 17], [39, 1])}, ""),
    "shuffled_segments": (
        {"q_len": 40, "heads": 1},
        {"q_segment_ids": SHUFFLED, "kv_segment_ids": 3 - SHUFFLED},
        "",
    ),
    "key_mask_2_1_1_4": (
        {"q_len": 4},
        {"mask": np.array([[1, 1, 0, 1], [0, 1, 0, 0]], bool)[:, None, None]},
        "",
    ),
    "mask_with_an_empty_row": ({}, {"mask": HOLES, "causal": True}, "tpu"),
    "mask_of_whole_blocks": ({"q_len": 150, "kv_len": 170, "heads": 1}, {"mask": BLOCKS}, "tpu"),
    "mask_for_each_head": (
        {"kv_heads": 2},
        {"mask": np.arange(24) < np.array([3, 24, 17, 0])[:, None, None]},
        "tpu",
    ),
    "row_mask": ({"heads": 1}, {"mask": normal(5, 24, 1) > 0}, "tpu"),
    "odd_lengths_all_at_once": (
        {"q_len": 21, "kv_len": 35, "kv_heads": 2},
        {"bias": normal(4, 2, 1, 1, 35), "mask": normal(5, 21, 35) > -1, **lengths([21, 9], [11, 35])},
        "tpu ring",
    ),
    "bias_far_from_zero": ({}, {"bias": normal(4, 2, 4, 24, 24) - 30}, "tpu"),
    "bias_of_minus_infinity": ({}, {"bias": np.where(HOLES, normal(4, 24, 24), np.float32(-np.inf))}, "tpu"),
    "softcap": ({"heads": 2}, {"softcap": 1.5, "causal": True}, "cudnn"),
    "wide_softcap_and_bias": ({"heads": 2}, {"softcap": 50.0, "bias": normal(4, 24, 24)}, "cudnn tpu"),
}

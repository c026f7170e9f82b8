import pytest

from flaxbridge.checkpoint.porting.names import Index, renamer


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [
        ({"fc": "dense"}, "a.fc.fc1", ["a.dense.fc1"]),
        ({"a": "b", "b": "a"}, "a.b", ["b.a"]),
        ({"transformer.": ""}, "transformer.wte", ["wte"]),
        ({"": "model"}, "fc", ["model.fc"]),
        ({"h.*": "Block_*", "h.0": "First"}, "h.12.h.0", ["Block_12.First"]),
        ({"0": "Dense_0", "1.0": "Block_0/Dense_1"}, "1.0", ["Block_0.Dense_1"]),
        ({"head": None}, "head.fc", []),
        ({"qkv": ("q", "k")}, "attn.qkv", ["attn.q", "attn.k"]),
        ({"x[1]": "é"}, "x[1].x1", ["é.x1"]),
        (str.upper, "a.b", ["A.B"]),
    ],
)
def test_rules(rules, name, expected):
    assert renamer(rules)(name) == expected


@pytest.mark.parametrize("rules", ["fc", {"fc": 1}, lambda name: 1])
def test_bad_rules(rules):
    with pytest.raises(TypeError, match="rename"):
        renamer(rules)("fc")


def test_positions_are_found_under_their_other_spellings_unless_that_is_ambiguous():
    index = Index(["blocks_0.mlp.layers.2", "layers_1", "a.0", "a_0"])
    found = [index.find(name) for name in ("blocks.0.mlp.2", "1", "a.0", "a_0", "a.layers.0")]
    assert found == ["blocks_0.mlp.layers.2", "layers_1", "a.0", "a_0", "a.layers.0"]

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labkit.results.cases import case_id, label, parse

LIKE = {"m": 16, "k": 512, "n": 16, "dtype": "bf16"}
TEXT = st.sampled_from(["1", "a", "a,b=1", "true", '"a"', "", "=", "1.0"])
CASES = st.dictionaries(TEXT, TEXT | st.sampled_from([1, 1.0, True, None, [1]]), max_size=2)


def test_ids_and_labels():
    assert case_id(LIKE) == "dtype=bf16,k=512,m=16,n=16"
    assert case_id({"shape": (2, 3), "mode": "a b"}) == 'mode="a b",shape=[2,3]'
    assert label(LIKE) == "16×512×16 · bf16"
    assert label({**LIKE, "batch": 2}) == "16×512×16 · bf16 · batch=2"


@given(st.lists(CASES, min_size=10))
def test_an_id_belongs_to_one_case_in_any_order_of_keys(cases):
    ids = {case_id(dict(reversed(case.items()))) for case in cases} | set(map(case_id, cases))
    assert len(ids) == len({json.dumps(case, sort_keys=True) for case in cases})


@pytest.mark.parametrize(
    "text", ["1x2x3", " 1 × 2 × 3 ", "1X2X3", "1, 2, 3", "(1,2,3)", "n=3 m = 1, k=2"]
)
def test_shapes_as_people_type_them(text):
    assert parse(text, LIKE) == {"m": 1, "k": 2, "n": 3, "dtype": "bf16"}


def test_a_shape_with_a_setting():
    assert parse("1x2x3 dtype='fp16'", LIKE) == {"m": 1, "k": 2, "n": 3, "dtype": "fp16"}


@pytest.mark.parametrize(
    "text", ["", "1x2", "1x2x3x4", "0x1x1", "-1x2x3", "1.5x2x3", "1,024x8x8", "big"]
)
def test_an_unreadable_shape_is_refused(text):
    with pytest.raises(ValueError, match="m×k×n in positive whole numbers, such as 16x512x16"):
        parse(text, LIKE)

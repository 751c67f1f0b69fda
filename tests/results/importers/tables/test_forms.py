"""Anyone's table of timings reads like a clean one, or says why not."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit

SAME = {
    "wide": "op,before_us,after_us\nadd,1250.5,500\nmul,12,24.25\n",
    "tabs": "op\tBEFORE (µs)\tAfter [us]\r\nadd\t1250.5\t500\r\n\r\nmul\t12\t24.25\r\n",
    "german": "\ufeffZeiten, Mai;;\n;;\nOp;Before (µs);After (µs)\nadd;1.250,5;500\nmul;12;24,25\n",
    "units in cells": 'op,before,after\nadd,"1,2505 ms",500us\nmul,12000 ns,"24,25 µs"\n',
    "units row": "op,before,after\n,[ms],(µs)\nadd,1.2505,500\nmul,.012,24.25\n",
    "dashes": "op,before_us,after_us\n,-,-\nadd,1250.5,500\nmul,12,24.25\n",
    "thousands": 'op,before_us,after_us\nadd,"1,250.5",500\nmul,12,24.25\nTotal,1262.5,524.25\n',
    "markdown": "|op|before us|after us|\n|-|-:|-:|\n|add|1250.5|500|\n|mul|12|24.25|\n",
    "long": "Variant,op,Time (ms)\nBefore,add,1.2505\nAFTER,add,.5\n"
    "before,mul,.012\nafter,mul,.02425",
    "unit column": "op,impl,time,unit\nadd,before,1.2505,ms\nadd,after,500,us\n"
    "mul,before,12,us\nmul,after,24250,ns\n",
    "records": '[{"op": "add", "before_us": 1250.5, "after_us": 500},'
    '{"op": "mul", "before_us": 12, "after_us": "24.25"}]',
    "columns": '{"op": ["add", "mul"], "before_us": [1250.5, 12], "after_us": [500, 24.25]}',
    "json lines": '{"op": "add", "before_us": 1250.5, "after_us": 500}\n'
    '{"op": "mul", "before_us": 12, "after_us": 24.25}\n',
    "wrapped": '{"gpu": "x", "results": [{"op": "add", "before_us": 1250.5, "after_us": 500},'
    '{"op": "mul", "before_us": 12, "after_us": 24.25}]}',
}


@pytest.fixture
def read(tmp_path):
    def compared(text, encoding="utf-8", **options):
        (tmp_path / "times.txt").write_bytes(text.encode(encoding))
        return labkit.compare(tmp_path / "times.txt", "before", "after", **options)

    return compared


@pytest.mark.parametrize(
    ("form", "encoding"),
    [*((form, "utf-8") for form in SAME), ("tabs", "utf-16"), ("tabs", "cp1252")],
)
def test_every_form_gives_the_same_times(read, form, encoding):
    cases = read(SAME[form], encoding).cases
    assert list(cases["case"]) == ["add", "mul"]
    assert list(cases["baseline_s"]) == pytest.approx([1250.5e-6, 12e-6])
    assert list(cases["candidate_s"]) == pytest.approx([500e-6, 24.25e-6])
    assert cases["speedup_low"].isna().all()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        (",,\n,,", "no rows"),
        ("op,old,new\na,1,2", "no column or variant 'before' or 'after'"),
        ("op;before;after\na;1,250;500\n", "line 2.*'1,250' is ambiguous.*--decimal"),
        ("op,before,after\na,1,5,2,5\n", "line 2 has more cells"),
        ("op,before_ms,after\na,1,2\n", "unit is ambiguous.*'2' has none"),
        ("op,before,after\na,1 kg,2 kg\nb,1,2", "'1 kg' is not a time"),
        ("op,before_us,before_ms,after_us\na,1,2,3\n", "'before' is ambiguous"),
        ("op,v,cpu_ms,gpu_ms\na,before,1,2\na,after,1,2\n", "ambiguous.*--time"),
        ("op,v,MB\na,before,1\na,after,2\n", "no column of times"),
        ("n,v,MB\n8,before,1\n8,after,2\n", "no column of times"),
        ("op,before (MB),after (MB)\na,1,2\n", "MB is no time or rate.*--better"),
        ("op,before (GB/s),after (ms)\na,1,2\n", "unit is ambiguous"),
        ("op,before (GB/s),after (Gb/s)\na,1,2\n", "unit is ambiguous"),
        ("Latency and TFLOPS\nop,before,after\na,1,2\n", "title.*--better"),
        ("n,v,ms\n1,before,1\n2,before,3\n4,after,2\n8,after,5\n", "'n' is ambig.*--parameter"),
        ("op,v,ms\nadd,before,1\nmul,after,2\n", "'op' is ambiguous"),
        (
            "op,n,v,ms\na,1,before,1\na,1,after,2\nb,2,before,3\nb,2,after,4\n"
            "c,4,before,5\nc,8,after,6\n",
            "'n' is ambiguous.*--parameter 'n'.*--ignore 'n'",
        ),
        ('op,before,after\n"a,1,2\n', "not a valid table"),
        ('[{"before": 1,', "not valid JSON"),
        pytest.param("[" * 10**5, "nested too deeply", id="deep"),
        pytest.param("before,after\n" + "1,2\n" * 100_001, "limit", id="long"),
        pytest.param(json.dumps({"before": [1] * 100_001, "after": [1]}), "limit", id="long json"),
    ],
)
def test_what_cannot_be_read_says_why(read, text, words):
    with pytest.raises(ValueError, match=f"times.txt.*{words}"):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    text = "op;before;after\na;1,250;500\n"
    assert [read(text, decimal=mark).geomean for mark in ".,"] == pytest.approx([2.5, 0.0025])
    either = read("op;before;after\na;1,250;2,500\n")
    assert either.geomean == 0.5 and "--decimal" in either.warnings[0]
    chosen = read("op,v,cpu_ms,gpu_ms\na,before,1,6\na,after,1,2\n", time="gpu_ms")
    assert chosen.worst == 3 and chosen.geomean == pytest.approx(3, rel=1e-15)


def test_failures_stay_in_the_table(read):
    result = read("op,before,after\na,4,2\nb,OOM,2\nc,3,\nd,0,1\n")
    assert result.geomean == 2 and list(result.cases["speedup"].isna()) == [False, *[True] * 3]
    assert [warning[-2] for warning in result.warnings] == ["b", "c", "d"]


def test_only_repeats_give_an_interval(read):
    def long(befores):
        lines = [f"a,before,{time}\na,after,{time / 2}" for time in befores]
        return read("\n".join(["op,variant,ms", *lines]))

    assert long([10, 10.2, 9.9, 10.1]).cases["verdict"][0] == "faster"
    assert math.isnan(long([10, 10, 10, 10]).geomean_low) and math.isnan(long([9, 10]).geomean_low)


CELLS = st.sampled_from(
    ["before", "after", "ms", "n", "time", "1", "1,5", "1.250", "2 us", "", "-1", "1e999", '"', "x"]
)


@settings(max_examples=150)
@given(st.lists(st.lists(CELLS, max_size=4), max_size=5), st.sampled_from(";,\t"), st.booleans())
def test_any_table_gives_a_result_or_a_reason(read, rows, delimiter, wide):
    rows = [["n", "before", "after"] if wide else ["n", "variant", "time"], *rows]
    try:
        result = read("\n".join(map(delimiter.join, rows)))
    except ValueError as error:
        assert "times.txt" in str(error)
    else:
        assert len(result.cases) and "Speed-up" in result.to_markdown() and repr(result)

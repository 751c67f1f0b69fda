import pandas as pd
import pytest
from helpers import AWKWARD, small_suite

CLEAN = [
    {"m": 16, "batch_size": 1024, "scale": 0.5, "dtype": "bf16"},
    {"m": 8, "batch_size": 2, "scale": 2},
]


def read(tmp_path, text, inputs=lambda m, batch_size, scale=1, dtype="fp32": m, encoding="utf-8"):
    (tmp_path / "shapes.csv").write_text(text, encoding=encoding)
    return small_suite(cases=tmp_path / "shapes.csv", inputs=inputs).cases


@pytest.mark.parametrize(
    "text",
    [
        "m,batch_size,scale,dtype\n16,1024,0.5,bf16\n8,2,2,\n",
        "Shapes of our model\n\nM;Batch size;Scale;DType\r\n16;1 024;0,5;bf16\r\n;;;\r\n8;2;2;\r\n",
        "sep=\t\nm\tbatch_size\tscale\tdtype\n16\t1024.0\t5e-1\tbf16\n8\t2\t2.0\n8\t2\t2\n",
        "```csv\nm,batch_size,scale,dtype\n１６,1024,０．５,bf16\n8,2,2\n```",
        ',m,batch_size,scale,dtype\n0,"16", 1024 ,.5,bf16\n# small\n1,8,2,2,\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_case_file_is_read_however_it_was_saved(tmp_path, text, encoding):
    assert repr(read(tmp_path, text, encoding=encoding)) == repr(CLEAN)


def test_cells_become_typed_values(tmp_path):
    quoted = AWKWARD.replace('"', '""')
    text = f'shape,causal,name,size\n"(2, 3)",TRUE,"{quoted}",64x64\n'
    wanted = {"shape": [2, 3], "causal": True, "name": AWKWARD, "size": "64x64"}
    assert read(tmp_path, text, lambda **case: 0) == [wanted]
    assert read(tmp_path, "m,batch_size\n#1,2") == [{"m": "#1", "batch_size": 2}]


def test_a_column_that_inputs_does_not_take_is_named(tmp_path):
    with pytest.warns(UserWarning, match="inputs takes no 'dtpye'"):
        assert read(tmp_path, "m,batch_size,dtpye\n1,2,bf16") == [{"m": 1, "batch_size": 2}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("16,1024\n8,2", "no column is named m, batch_size"),
        ("m,batch_size\n", "no cases"),
        ("m,batch_size,M\n1,2,3", "two columns are named m"),
        ("m,batch_size\n1,2\n3,", "line 3: it has no batch_size"),
        ("m,batch_size\n1,2,3", "line 2: it has more cells"),
        ('m,batch_size\n1,"1,024"', "'1,024' is ambiguous"),
        ("m;batch_size\n1;1.024", "'1.024' is ambiguous"),
        ("m,batch_size\n1,2\n#REF!,2", "line 3: #REF! is a spreadsheet's error"),
        ("m,batch_size\n[1,2]", "not closed"),
        ("m,batch_size\n1,1e999", "line 2: a case holds JSON values"),
    ],
)
def test_a_bad_case_file_names_its_fault(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"shapes.csv: .*{cause}"):
        read(tmp_path, text)


@pytest.mark.parametrize("first", ["", "Unnamed: 0"])
def test_the_index_that_pandas_saved_is_no_parameter(tmp_path, first):
    text = f"{first},m,dtype\n0,16,bf16\n1,8,fp32\n"
    wanted = [{"m": 16, "dtype": "bf16"}, {"m": 8, "dtype": "fp32"}]
    assert read(tmp_path, text, lambda **case: 0) == wanted


def test_yes_and_no_are_booleans_unless_the_parameter_is_text(tmp_path):
    text = "causal,bias,mode,land\nno,WAHR,no,no\nYes,FALSCH,yes,se\n"
    assert read(tmp_path, text, lambda causal, bias, land, mode="no": 0) == [
        {"causal": False, "bias": True, "mode": "no", "land": "no"},
        {"causal": True, "bias": False, "mode": "yes", "land": "se"},
    ]


def test_a_closing_total_is_left_out_but_an_op_called_sum_is_not(tmp_path):
    with pytest.warns(UserWarning, match="line 4 is left out, as a summary"):
        cases = read(tmp_path, "op,n\nadd,1\nsum,2\nTotal,3\n", lambda op, n: 0)
    assert cases == [{"op": "add", "n": 1}, {"op": "sum", "n": 2}]


@pytest.mark.parametrize("names", [["max", "average"], ["forward", "total", "forward", "total"]])
def test_a_last_case_may_be_named_like_a_summary(tmp_path, names):
    text = "op,n\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names))
    assert [case["op"] for case in read(tmp_path, text, lambda op, n: 0)] == names


def test_cases_are_read_from_a_workbook(tmp_path):
    pd.DataFrame(CLEAN).to_excel(tmp_path / "shapes.xlsx")
    assert small_suite(cases=tmp_path / "shapes.xlsx", inputs=lambda **case: 0).cases == CLEAN

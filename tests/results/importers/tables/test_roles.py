"""Which columns are parameters, which is measured, and which direction is better."""

import io
import math
import random
import statistics

import pandas as pd
import pytest

import labkit
from labkit.errors import InputError

SWEEP = [(128, 1, 0.5), (512, 4, 2), (8192, 100, 300)]
SWEEP_GEOMEAN = (2 * 2 / 3) ** (1 / 3)


@pytest.fixture
def read(tmp_path):
    def compared(text, **options):
        (tmp_path / "times.csv").write_text(text)
        return labkit.compare(tmp_path / "times.csv", "a", "b", **options)

    return compared


def side(name, parameter="n"):
    rows = [(row[0], name, row[1 + (name == "b")]) for row in SWEEP]
    return pd.DataFrame(rows, columns=[parameter, "impl", "time_ms"])


def assert_is_the_sweep(result):
    assert (len(result.cases), result.regressions) == (3, 1)
    assert result.geomean == pytest.approx(SWEEP_GEOMEAN)


@pytest.mark.parametrize(
    "name", ["max_seq_len", "num_samples", "mem_format", "x_value", "timeout_ms", "run", "flops"]
)
def test_a_parameter_is_never_pooled_whatever_its_name(read, name):
    table = pd.concat([side("a", name), side("b", name)], ignore_index=True)
    assert_is_the_sweep(read(table.to_csv(index=False)))
    assert_is_the_sweep(labkit.compare(table.set_index(name), "a", "b"))
    assert_is_the_sweep(labkit.compare(table.set_index(name).rename_axis(None), "a", "b"))


def test_a_table_with_labkits_column_names_keeps_its_other_parameters():
    table = pd.concat([side("a"), side("b")]).set_axis(["n", "variant", "median_s"], axis=1)
    assert_is_the_sweep(labkit.compare(table.assign(case="add"), "a", "b"))


def test_the_row_numbers_of_two_joined_tables_are_ignored(read):
    table = pd.concat([side("a"), side("b")[::-1].reset_index(drop=True)])
    assert_is_the_sweep(read(table.to_csv()))
    assert_is_the_sweep(read(pd.read_csv(io.StringIO(table.to_csv())).to_csv()))


@pytest.mark.parametrize(
    "text",
    [
        "Matmul (TFLOPS)\nN,a,b\n1024,200,100\n",
        "N,a,b\n1024,200,100\n\nAll in GB/s\n",
        "Scores; higher is better\nN,a,b\n1024,200,100\n",
        "N,a,b\n,TFLOPS,TFLOPS\n1024,200,100\n",
        "N,metric,a,b\n1024,TFLOPS,200,100\n",
        "N,a (TOPS),b (TOPS)\n1024,200,100\n",
        "N,a (TFLOPS),b (GFLOP/s)\n1024,200,100000\n",
        "N,a_tokens_per_s,b_tokens_per_s\n1024,200,100\n",
        "N,a,b\n1024,200 it/s,100 it/s\n",
        "N,impl,throughput\n1024,a,200\n1024,b,100\n",
        "N,impl,value,unit\n1024,a,200,GB/s\n1024,b,100,GB/s\n",
        '{"unit": "img/s", "results": [{"N": 1024, "a": 200, "b": 100}]}',
    ],
)
def test_half_the_rate_is_half_the_speed(read, text):
    result = read(text)
    assert result.geomean == pytest.approx(0.5) and result.regressions == 1
    assert result.higher_is_better and "higher is better" in result.to_markdown()
    assert result.cases["candidate_rate"][0] / result.cases["baseline_rate"][0] == 0.5
    assert math.isnan(result.cases["baseline_s"][0]) and math.isnan(result.total_ratio)


@pytest.mark.parametrize(
    "text",
    [
        "On a card with 3.35 TB/s and 989 TFLOPS\nN,a,b\n1024,200,100\n",
        "Matmul (TFLOPS)\nN,a (ms),b (ms)\n1024,200,100\n",
        "N,a (ms/token),b (ms/token)\n1024,200,100\n",
        "N,a / s,b / s\n1024,200,100\n",
        "N,impl,time/s\n1024,a,200\n1024,b,100\n",
        "N,impl,std_ms,tflops,time_ms,compile_s\n1024,a,1,3,200,5\n1024,b,2,4,100,50\n",
    ],
)
def test_half_the_time_is_twice_the_speed(read, text):
    result = read(text)
    assert result.geomean == pytest.approx(2) and "lower is better" in repr(result)


def test_without_a_unit_the_direction_is_stated_and_can_be_set(read):
    text = "N,a,b\n1024.000000,200.000000,100.000000\n"  # as older Tritons write it
    assert read(text).geomean == 2 and "for rates, give --better higher" in read(text).to_markdown()
    rates = read(text, better="higher")
    assert rates.geomean == 0.5 and rates.to_markdown().count("--better=higher") == 1
    assert list(rates.cases["case"]) == ["N=1024"]


def test_of_rows_with_several_units_the_times_alone_count(read):
    result = read(
        "op,provider,metric_name,metric_unit,x_value,y_value_50,y_value_20,timestamp\n"
        "add,a,speed,ms,64,3.125,3.001,2024-09-03 15:31:39\n"
        "add,b,speed,ms,64,6.25,6.001,2024-09-03 15:31:40\n"
        "add,a,memory,MB,64,512.5,512.5,2024-09-03 15:31:41\n"
        "add,b,memory,MB,64,1.5,1.5,2024-09-03 15:31:41\n"
    )
    assert list(result.cases["baseline_s"]) == [0.003125] and result.geomean == 0.5
    assert "Left out 2 values of another quantity." in result.warnings


def test_flags_settle_a_column_that_could_be_a_parameter(read):
    text = "op,block,v,ms\n" + "".join(
        f"{op},{block},{name},{time}\n"
        for op, block, name, time in [
            ("x", 1, "a", 2), ("x", 1, "b", 1), ("y", 2, "a", 2), ("y", 2, "b", 1),
            ("z", 4, "a", 16), ("z", 8, "b", 1),
        ]
    )  # fmt: skip
    assert read(text, parameters="block").geomean == pytest.approx(2)
    assert read(text, ignore=["block"]).geomean == pytest.approx(4)


@pytest.mark.parametrize(("heading", "unit"), [("size_mb", ""), ("timeout_ms", ""), ("p", ".125")])
def test_a_unit_or_a_fraction_does_not_pair_rows_that_differ_in_a_parameter(read, heading, unit):
    rows = ["x,1,a,2", "x,1,b,1", "y,2,a,4", "y,2,b,7", "z,4,a,16", "z,8,b,3"]
    body = "\n".join(row[:3] + unit + row[3:] for row in rows)
    with pytest.raises(ValueError, match=f"'{heading}' is ambiguous"):
        read(f"op,{heading},v,time_ms\n{body}")
    assert len(read(f"op,std_ms,v,time_ms\n{body}").cases) == 3


def test_blank_lines_do_not_count_towards_the_limit_of_rows(read):
    assert read("n,a,b\n" + "\n" * 100_001 + "1,4,2\n").geomean == 2


def test_a_column_that_counts_runs_holds_repeats(read):
    text = "run,n,a_ms,b_ms\n" + "".join(f"{k},8,{10 + k / 10},{5 + k / 10}\n" for k in (1, 2, 3))
    assert list(read(text).cases["verdict"]) == ["faster"]
    assert len(read(text, parameters="run").cases) == 3


@pytest.mark.parametrize("heading", ["min_ms", "p99 (us)", "std_sort_ms", "max_latency"])
def test_the_only_column_of_times_is_read_whatever_its_name(read, heading):
    table = pd.concat([side("a"), side("b")]).rename(columns={"time_ms": heading})
    assert_is_the_sweep(read(table.to_csv(index=False)))


def test_names_that_are_both_columns_and_values(read):
    text = "a,b,impl,{}\n2,8,a,4\n2,8,b,1\n"
    assert read(text.format("t_ms")).geomean == read(text.format("t"), time="t").geomean == 4
    with pytest.raises(ValueError, match=r"also in 'impl'.*--ignore.*--time"):
        read(text.format("t"))
    text = "n,a{0},b{0},winner\n1,2,8,a\n2,4,1,b\n"
    assert read(text.format("_ms")).geomean == read(text.format(""), ignore="winner").geomean == 1


def test_a_parameter_called_unit_does_not_overrule_a_heading(read):
    text = "unit,v,time_ms\n" + "".join(
        f"{u},a,{t}\n{u},b,1.5\n" for u, t in [("s", 3), ("MB", 12)]
    )
    assert list(read(text).cases["baseline_s"]) == [0.003, 0.012]


def test_letter_case_tells_cases_apart_only_if_both_sides_have_both(read):
    assert read("op,v,ms\nAdd,a,4\nadd,b,1\nmul,a,1\nMUL,b,1\n").geomean == pytest.approx(2)
    assert len(read("layout,v,ms\nNt,a,4\nNt,b,1\nnT,a,1\nnT,b,1\n").cases) == 2


def test_titles_between_the_rows_keep_their_blocks_apart(read):
    result = read("n,v,ms\nfp16,,\n8,a,4\n8,b,1\nfp32,,\n8,a,10\n8,b,40\n")
    assert list(result.cases["speedup"]) == [4, 0.25]


def test_a_last_op_called_sum_is_a_case_unless_it_adds_up(read):
    assert len(read("op,a,b\nadd,4,2\nmul,6,3\nsum,1,8\n").cases) == 3
    assert len(read("op,a,b\nadd,4,2\nmul,6,3\nsum,10,5\n").cases) == 2


NAMES = [
    "n", "max_seq_len", "num_samples", "mem_format", "x_value", "min_size", "timeout_ms", "time",
    "duration_s", "speed", "flops", "bytes", "status", "unit", "metric", "error", "mean", "std",
    "index", "id", "run", "sample", "clock", "size_mb", "value", "case", "ratio", "µ", "tokens/s",
]  # fmt: skip
VALUES = [
    [128, 512, 8192, 65536], [3, 5, 7], [0.1, 0.25, 0.5], [1.125, 2.375, 10.75],
    ["fp16", "bf16", "fp32"], ["add", "sum", "mean"], ["2x3", "(4, 5)", "[6, 7]"],
    ["a,b", 'say "x"', "a;b", "C:\\xdata"],
]  # fmt: skip
TIMES = ["{}_ms", "{} (us)", "{} [s]", "{} (µs)", "{}_ns"]
RATES = ["{} (TFLOPS)", "{} (GB/s)", "{}_items_per_s"]
SAVE = {
    "frame": lambda table, path, index: table,
    "csv": lambda table, path, index: table.to_csv(path, index=index),
    "german": lambda table, path, index: table.to_csv(path, index=index, sep=";", decimal=","),
    "tsv": lambda table, path, index: table.to_csv(path, index=index, sep="\t", encoding="utf-16"),
    "xlsx": lambda table, path, index: table.to_excel(path, index=index, engine="openpyxl"),
    "records": lambda table, path, index: table.reset_index().to_json(path, orient="records"),
    "columns": lambda table, path, index: table.reset_index().to_json(path),
    "split": lambda table, path, index: table.reset_index().to_json(path, orient="split"),
}


def random_table(rng):
    """Gives the table, its true geometric mean, and whether its times have a unit."""
    names = rng.sample(NAMES, rng.randint(1, 3))
    # A status of False is a failure.
    values = [rng.choice(VALUES + [[True, False]] * (name != "status")) for name in names]
    grid = pd.MultiIndex.from_product(values, names=names)
    cases = grid.to_frame(index=False).to_dict("records")
    cases = rng.sample(cases, rng.randint(1, min(len(cases), 8)))
    form, is_wide = rng.choice(TIMES * 2 + RATES + ["{}"]), rng.random() < 0.4
    repeats = 1 if is_wide else rng.choice([1, 1, 3, 4])
    variants = rng.choice([["old", "new"], ["new", "third", "old"]])
    measured = form.format(
        rng.choice(["latency", "kernel", "median", "t", "min"]) if form in TIMES else "y"
    )
    extras = rng.sample(["std_ms", "peak_mb", "noise"], rng.choice([0, 0, 1, 2]))
    rows, logs = [], []
    for case in cases:
        draws = {name: [rng.uniform(1, 900) for _ in range(repeats)] for name in variants}
        ratio = statistics.median(draws["old"]) / statistics.median(draws["new"])
        logs.append(math.log(1 / ratio if form in RATES else ratio))
        if is_wide:
            rows.append(case | {form.format(name): each[0] for name, each in draws.items()})
        else:
            rows += [case | {"impl": v, measured: x} for v in variants for x in draws[v]]
    if not is_wide and len(cases) > 2 and rng.random() < 0.3:  # one side misses the last case
        rows = [
            row
            for at, row in enumerate(rows[::-1])
            if at >= len(rows) / len(cases) or row["impl"] != "new"
        ]
        logs.pop()
    table = pd.DataFrame([row | {name: rng.uniform(1, 9) for name in extras} for row in rows])
    table = table.sample(frac=1, random_state=rng.randrange(2**31))
    if rng.random() < 0.3:
        table = table[rng.sample(list(table), table.shape[1])]
    if (index := rng.choice(["gaps", "fresh", "named", "joined"])) == "named":
        table = table.set_index(rng.sample(names, rng.randint(1, len(names))))
    elif index == "joined" and not is_wide:
        table = pd.concat(part.reset_index(drop=True) for _, part in table.groupby("impl"))
    elif index == "fresh":
        table = table.reset_index(drop=True)
    return table, math.exp(statistics.fmean(logs)), form in TIMES


@pytest.mark.parametrize("seed", range(150))
def test_a_random_table_gives_the_true_mean_or_names_its_flag(tmp_path, seed):
    rng = random.Random(seed)
    table, geomean, has_unit = random_table(rng)
    save, index = SAVE[rng.choice(list(SAVE))], any(table.index.names) or rng.random() < 0.5
    saved = save(table, path := tmp_path / "table.xlsx", index)
    try:
        result = labkit.compare(path if saved is None else saved, "old", "new")
    except InputError as error:
        assert not has_unit and "--" in str(error), table
    else:
        assert result.geomean == pytest.approx(geomean, rel=1e-6), table

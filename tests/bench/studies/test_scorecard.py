import json
import math
import random

import pytest
from helpers import small_suite

import labkit
from labkit import package_data
from labkit.bench.studies.plan_file import read_plan
from labkit.bench.studies.scorecard import Scorecard
from labkit.results import formatting, result_rows
from labkit.results.environment import describe
from labkit.suites import lookup
from labkit.ui.studies.scorecard_view import tables

PLAN = """
candidate = "mine"
[techniques]
fuse = { needs = ["cache"] }
[[phase]]
techniques = ["cache"]
time_saved = "25%"
[[phase]]
name = "<b>two</b>"
techniques = ["fuse"]
time_saved = 0.2
[overall]
mean = "30%"
max = "60 %"
std = "30%"
error = "at most 1e-6"
peak_bytes = "< 100"
"""


def mine(x, cache=True, fuse=True):
    return x * 2


def scorecard(tmp_path, text=PLAN, **variants):
    (tmp_path / "plan.toml").write_text(text)
    suite = small_suite(variants or {"plain": lambda x: x + x, "mine": mine})
    return Scorecard(read_plan(tmp_path / "plan.toml"), suite)


def results(card, times_s, noise=0.02, rounds=400):
    """Made-up samples, so that the right verdicts are known."""
    draw, environment = random.Random(0), describe(card._suite._device, None)
    rows = []
    for case in ("a", "b"):
        for variant, time_s in zip(card._variants, times_s, strict=True):
            samples = [time_s * math.exp(draw.gauss(0, noise)) for _ in range(rounds)]
            rows.append(result_rows.blank() | {
                "case": case, "variant": variant, "status": "ok", "measurement": case, "params": {},
                "median_s": sorted(samples)[rounds // 2], "samples_s": samples, "error": 0.0,
                "rounds": list(range(rounds)), "peak_bytes": 100, "environment": environment,
                "device": "cpu", "note": "",
            })  # fmt: skip
    return result_rows.frame(rows)


def verdicts(table):
    return dict(table[table["verdict"] != ""][["name", "verdict"]].values)


def test_each_phase_is_judged_against_the_one_before(tmp_path):
    card = scorecard(tmp_path)
    table = card.judged(results(card, [1.0, 0.5, 0.45]))
    assert verdicts(table) == {
        "Phase 1": "achieved", "<b>two</b>": "missed", "mean": "achieved", "max": "missed",
        "std": "achieved", "error": "achieved", "peak_bytes": "missed",
    }  # fmt: skip
    lines = table.set_index("name")
    assert lines.loc["<b>two</b>", "value"] == pytest.approx(0.1, abs=0.01)
    assert lines.loc["<b>two</b>", "speedup"] == pytest.approx(1 / 0.45, rel=0.01)
    assert list(lines.loc[["cache", "fuse"], "against"]) == ["plain", "cache"]
    assert "&lt;b&gt;two" in tables(table) and "<b>two" not in tables(table)


def test_an_interval_that_holds_the_target_is_unclear(tmp_path):
    card = scorecard(tmp_path)
    assert verdicts(card.judged(results(card, [1, 0.75, 0.1], noise=0.3)))["Phase 1"] == "unclear"
    few = card.judged(results(card, [1, 0.1, 0.01], rounds=3)).set_index("name")
    assert few.loc["max", "verdict"] == "unclear" and "too few" in few.loc["max", "reason"]


def test_a_wrong_variant_achieves_nothing(tmp_path):
    card = scorecard(tmp_path, plain=lambda x: x, mine=lambda x, cache, fuse: x * (1 + fuse))
    table = card.run().set_index("name")
    assert set(table.loc[["<b>two</b>", "mean", "error"], "verdict"]) == {"unclear"}
    assert "wrong" in table.loc["<b>two</b>", "reason"] and table.loc["Phase 1", "time_s"] > 0
    assert set(labkit.Store().results()["suite"]) == {"small scorecard"}


def test_a_phase_with_a_case_of_its_own_is_judged_there_alone(tmp_path):
    seen = set()

    def noting(x, cache, fuse):
        seen.add((len(x), cache, fuse))
        return x * 2

    text = PLAN.replace("time_saved = 0.2", 'case = "n=5"')
    table = scorecard(tmp_path, text, plain=lambda x: x + x, mine=noting).run().set_index("name")
    assert seen == {(8, True, False), (16, True, False), (5, True, False), (5, True, True)}
    own = labkit.Store().results().query("case == 'n=5'").set_index("variant")["median_s"]
    assert table.loc["<b>two</b>", "time_s"] == pytest.approx(own["mine: fuse + cache"])
    assert table.loc["<b>two</b>", "about"] == "fuse, on n=5"
    assert table.loc["mean", "about"] == "Phase 1" and len(table.attrs["cases"]) == 2


ABLATED = """
candidate = "mine"
ablation = true
[techniques]
fuse = { needs = ["base"] }
[[phase]]
techniques = ["base", "cache"]
time_saved = "25%"
[[phase]]
techniques = ["fuse"]
time_saved = "25%"
"""


def switched(x, base=True, cache=True, fuse=True):
    return x * 2


def ablated(tmp_path, text=ABLATED):
    """Fusing takes the work that the cache would save. So the cache gains only without it."""
    card = scorecard(tmp_path, text, plain=lambda x: x + x, mine=switched)
    times_s = {"plain": 10, "base": 10, "cache": 5, "base + cache": 5, "fuse + base": 2.1}
    names = [name.removeprefix("mine: ") for name in card._variants]
    return card.judged(results(card, [times_s.get(name, 2) for name in names]))


def test_a_phase_is_also_judged_by_switching_off_what_no_other_needs(tmp_path):
    table = ablated(tmp_path)
    assert verdicts(table) == {
        "Phase 1": "achieved", "Phase 1, switched off": "missed",
        "Phase 2": "achieved", "Phase 2, switched off": "achieved",
    }  # fmt: skip
    line = table.set_index("name").loc["Phase 1, switched off"]
    assert line["about"] == "without cache (still with base)"
    assert list(line[["against_s", "time_s"]]) == pytest.approx([2.1, 2], rel=0.01)
    assert line["value"] == pytest.approx(1 - 2 / 2.1, abs=0.01)
    assert "time without it" in tables(table)
    assert "ablation" not in set(ablated(tmp_path, ABLATED.replace("true", "false"))["section"])


def test_a_phase_that_others_need_whole_is_not_switched_off(tmp_path):
    table = ablated(tmp_path, ABLATED.replace('["base"]', '["base", "cache"]'))
    line = table.set_index("name").loc["Phase 1, switched off"]
    assert (line["verdict"], line["about"]) == ("skipped", "other phases need all of it")
    assert "nan" not in tables(table).split("</style>")[-1]


def test_a_phase_may_name_what_it_switches_off(tmp_path):
    text = ABLATED + 'switch_off = ["base", "cache", "fuse"]'
    line = ablated(tmp_path, text).set_index("name").loc["Phase 2, switched off"]
    assert line["against_s"] == pytest.approx(10, rel=0.01)  # with nothing on, the baseline
    with pytest.raises(ValueError, match="Phase 2 switches off 'fuze', which no phase has"):
        ablated(tmp_path, ABLATED + 'switch_off = ["fuze"]')


def test_an_ablation_without_a_candidate_uses_the_phases_variants(tmp_path):
    text = 'ablation = true\n[[phase]]\ntechniques = ["a"]\n'
    text += '[[phase]]\ntechniques = ["b"]\nvariant = "both"'
    card = scorecard(tmp_path, text, **dict.fromkeys(["plain", "a", "both", "b"], mine))
    lines = card.judged(results(card, [8, 4, 1, 2])).set_index("name")
    saved = lines.loc[["Phase 1, switched off", "Phase 2, switched off"], "value"]
    assert list(saved) == pytest.approx([0.5, 0.75], abs=0.01)


@pytest.mark.parametrize(("case", "lengths"), [("n=16", {16}), ("n=99", {8, 16})])
def test_techniques_alone_may_keep_to_one_of_the_suites_cases(tmp_path, case, lengths):
    seen = set()

    def noting(x, base, cache, fuse):
        seen.add((len(x), base))
        return x * 2

    text = f'alone_case = "{case}"' + ABLATED
    table = scorecard(tmp_path, text, plain=lambda x: x + x, mine=noting).run().set_index("name")
    assert {length for length, base in seen if not base} == lengths
    assert {length for length, base in seen if base} == {8, 16} and len(table.attrs["cases"]) == 2
    assert (table["time_s"] > 0).all()


def test_a_plan_of_plain_variants_beside_its_suites_file(tmp_path):
    (tmp_path / "sums.py").write_text(
        "import labkit, torch\n"
        "variants = {'add': lambda x: x + x, 'mul': lambda x: 2 * x, 'both': lambda x: x * 2}\n"
        "suite = labkit.Suite('sums', [{}], lambda: torch.ones(9), variants, filler='none')"
    )
    text = 'suite = "sums.py"\n[[phase]]\ntechniques = ["mul"]\n[[phase]]\nvariant = "both"'
    (tmp_path / "p.toml").write_text(text, encoding="utf-16", newline="\r\n")
    table = lookup.scorecard(tmp_path / "p.toml", None, quick=True).run()
    assert list(table["name"]) == ["add", "Phase 1", "Phase 2", "mul"]
    assert (table["time_s"] > 0).all()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"25%"', "25", 'time_saved in phase 1 must be a share under 100%, such as "25%"'),
        ('"25%"', "25%", "not valid TOML.*line 7"),
        ('"25%"', "nan", "must be a share"),
        ("time_saved = 0.2", "time_save = 0.2", "phase 2 has no setting 'time_save'"),
        ('["fuse"]', '"fuse"', "techniques in phase 2 must be a list"),
        ('["fuse"]', '["fuze"]', "'mine' got an unexpected keyword argument 'fuze'"),
        ('["fuse"]', "[]", "phase 2 needs techniques or a variant"),
        ('needs = ["cache"]', 'needs = ["fuse"]', "need each other"),
        ('needs = ["cache"]', 'needs = ["x"]', "needs 'x', which is no technique"),
        ('techniques = ["cache"]', 'techniques = ["fuse"]', "which is no technique"),
        ('candidate = "mine"', "", "no variant 'cache'"),
        ('candidate = "mine"', 'baseline = "none"', "one of plain, mine, not 'none'"),
        ("<b>two</b>", "Phase 1", "same name"),
        ("time_saved = 0.2", 'case = "n=8"', "which the suite has already"),
        ("time_saved = 0.2", 'case = "n="', "cannot read 'n='"),
        ("time_saved = 0.2", "case = { n = 5 }", "case in phase 2 must be text"),
        ("time_saved = 0.2", 'switch_off = ["fuse"]', "needs ablation = true"),
        ("candidate", 'ablation = "yes"\ncandidate', "ablation in the plan must be true or false"),
        ("candidate", 'alone_case = "n="\ncandidate', "cannot read 'n='"),
        ("error =", "eror =", "one of error, peak_bytes, not 'eror'"),
        ("< 100", "100", "peak_bytes in .overall. must be like"),
        ("[overall]", '[overall]\nafter = "3"', "after in .overall. must be one of"),
        pytest.param("candidate", "x = " + "[" * 20_000 + "\ny", "nested too deeply", id="deep"),
        pytest.param("candidate", "#" * 70_000 + "\nx", "larger than the limit", id="large"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause_before_anything_runs(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=rf"plan\.toml.*{cause}"):
        scorecard(tmp_path, PLAN.replace(old, new, 1))


def test_the_shipped_plan_keeps_fusion_out_of_its_phases():
    plan = read_plan(package_data.plans()["decode"])
    assert [phase.time_saved for phase in plan.phases] == [0.25, 0.2, 0.3, None, None]
    assert plan.after == "Phase 2" and plan.phases[3].techniques == ("fusion",)
    assert plan.techniques["solvers"].needs == {"layout", "engine", "caches", "fusion"}
    assert plan.ablation and [plan.switched_off(phase) for phase in plan.phases[:3]] == [
        {"pooling", "tiles", "caches"}, {"precision", "batching"}, {"video_solvers"},
    ]  # fmt: skip


def test_the_recorded_scorecard_shows_each_of_its_verdicts():
    rows = json.loads((package_data.RECORDED / "scorecard.json").read_text())["rows"]
    html = labkit.Lab.recorded("scorecard").data
    assert "Recorded" in html and "nan" not in html.split("</style>")[-1]
    for verdict in ("achieved", "missed", "unclear"):
        assert html.count(f">{verdict}<") == sum(row["verdict"] == verdict for row in rows)


def test_a_warning_names_a_variant_once_however_many_cases_have_it():
    rows = [{"variant": name, "reason": "", "warnings": ["hot"]} for name in "abcdeabcde"]
    assert formatting.remarks(rows) == ["Every variant: hot"]
    assert formatting.remarks([*rows[:2], *rows[5:7]]) == ["a, b: hot"]

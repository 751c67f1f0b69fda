import functools

import pytest
import torch
from helpers import small_suite

from labkit.bench.source.code_hash import code_hash


def defined(source):
    names = {"__name__": "cell"}
    exec(source, names)
    return code_hash(names["f"])


def test_comments_and_position_do_not_count():
    assert defined("def f(x): return x + 1") == defined("\n\ndef f(x):\n  # why\n  return x + 1")


def test_data_counters_and_unrelated_names_do_not_count():
    source = "n = calls = %d\ndef f(x):\n global calls\n calls += 1\n return x.n"
    assert defined(source % 1) == defined(source % 2)


@pytest.mark.parametrize(
    "source",
    [
        "seen = []\ndef f(x): seen.append(len(seen)); return x",
        "cache = {'a': {}}\ndef f(x): return cache['a'].setdefault(len(x), lambda y: y)(x)",
        "def make(n):\n def f(x):\n  nonlocal n\n  n += 1\n  return x\n return f\nf = make(0)",
        "class C:\n def __call__(s, x): s.n = getattr(s, 'n', 0) + 1; return x\nf = C()",
    ],
)
def test_what_a_variant_fills_as_it_runs_does_not_count(source):
    exec(source, names := {"__name__": "cell"})
    suite = small_suite({"f": names["f"]}, max_time_s=0.001)
    hashes = {*suite.run(profile=True)["code_hash"], *suite.run()["code_hash"]}
    assert hashes == {code_hash(names["f"])} == {defined(source)}


def test_a_setting_beside_a_cache_is_edited_in_place():
    source = "S = {'block': 64}\ndef f(x): S['calls'] = S.get('calls', 0) + 1; return x"
    exec(source, names := {"__name__": "cell"})
    small_suite({"f": names["f"]}, max_time_s=0.001).run()
    names["S"]["block"] = 128
    assert code_hash(names["f"]) != defined(source)


@pytest.mark.parametrize(
    ("source", "values"),
    [
        ("def f(x, dtype=%s): return x.to(dtype)", "torch.float16 torch.bfloat16"),
        ("DTYPE = %s\ndef f(x): return x.to(DTYPE)", "torch.float16 torch.bfloat16"),
        ("f = lambda x, *, to=torch.%s: x.to(memory_format=to)", "channels_last preserve_format"),
        ("CONFIG = {'BLOCK': %s}\ndef f(x): return g(x, **CONFIG)", "64 128"),
        ("CONFIG = {'a': [{'b': %s}]}\ndef f(x): return CONFIG", "64 128"),
        ("f = (lambda blocks: lambda x: blocks[0])([%s])", "64 128"),
        ("KINDS = {%s}\ndef f(x): return x in KINDS", "'a' 'b'"),
        ("import types\nc = types.SimpleNamespace(block=%s)\ndef f(x): return c.block", "64 128"),
        ("class C:\n block = %s\ndef f(x): return C.block", "64 128"),
        ("class C:\n def run(s): return %s\nc = C()\ndef f(x): return c.run()", "64 128"),
        ("class C:\n def run(s, x): return s.n\nc = C()\nc.n = %s\nf = c.run", "64 128"),
        ("KERNELS = {'a': lambda x: x * %s}\ndef f(x): return KERNELS['a'](x)", "2 3"),
        ("ACT = %s\ndef f(x): return ACT(x)", "torch.relu torch.tanh"),
        ("f = torch.nn.Dropout(%s)", "0.1 0.2"),
    ],
)  # fmt: skip
def test_an_edited_setting_changes_the_hash(source, values):
    old, new = (f"import torch\n{source % value}" for value in values.split())
    assert defined(old) == defined(old) != defined(new)


def test_a_container_that_holds_itself_is_hashed():
    assert defined("a = [1]\na.append(a)\nf = lambda: a") != defined("a = [2]\nf = lambda: a")


def test_a_long_chain_of_helpers_is_hashed():
    chain = "".join(f"def f{n or ''}(): return f{n + 1}()\n" for n in range(2000))
    assert defined(f"{chain}def f2000(): return 1") != defined(f"{chain}def f2000(): return 2")


def test_what_changes_the_work_changes_the_hash():
    hashes = [
        *(
            defined(source % n)
            for n in (1, 2)
            for source in (
                "f = lambda x: x + %d",
                "f = lambda x, n=%d: x + n",
                "f = (lambda n: lambda x: x + n)(%d)",
                "def g(x): return g(x) * %d\ndef f(x): return g(x)",
                "def g(x): return x * %d\ndef f(xs): return [g(x) for x in xs]",
                "BLOCK = %d\ndef f(x): return x * BLOCK",
                "class A:\n def g(self): return %d\ndef f(x): return A().g()",
                "class M:\n def __call__(s): s.g()\n def g(s): return s * %d\nf = M()",
                "import torch\n@torch.compile\ndef g(x): return x / %d\nf = lambda x: g(x)",
                "import torch\n@torch.no_grad()\ndef f(x): return x - %d",
            )
        ),
        *map(code_hash, [torch.relu, torch.abs, torch.nn.ReLU(), torch.nn.SiLU()]),
        *(code_hash(functools.partial(torch.sum, dim=dim)) for dim in (0, 1)),
    ]
    assert len(set(hashes)) == len(hashes)

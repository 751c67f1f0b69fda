import functools

import torch

from labkit.bench._code_hash import code_hash


def defined(source):
    names = {"__name__": "cell"}
    exec(source, names)
    return code_hash(names["f"])


def test_comments_and_position_do_not_count():
    assert defined("def f(x): return x + 1") == defined("\n\ndef f(x):\n  # why\n  return x + 1")


def test_data_counters_and_unrelated_names_do_not_count():
    source = "n = calls = %d\nseen = [n]\ndef f(x):\n global calls\n calls += 1\n return x.n, seen"
    assert defined(source % 1) == defined(source % 2)


def test_a_long_chain_of_helpers():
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

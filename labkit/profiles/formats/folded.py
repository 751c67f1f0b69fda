"""Folded stacks: a line for each stack, such as `main;load;read 12`."""

import functools
import re
from collections.abc import Iterable, Iterator

from labkit.errors import InputError
from labkit.profiles.tree import MAX_DEPTH, ROOT, Tree
from labkit.text_files import quoted

_COUNT = re.compile(r"\+?([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
# A comment may end in a number too. A stack whose root is named like one is indented, or goes on.
_COMMENT = re.compile(r"# (?!.*;\S)")
_SEPARATORS = str.maketrans(";\n\r", ":  ")


def read_folded(lines: Iterable[str]) -> tuple[Tree, list[str]]:
    tree, warnings = Tree(), []
    shared = functools.cache(lambda name: name.strip() or "(unnamed)")
    stacks = numbered = 0
    for number, line in enumerate(lines, 1):
        *stack, count = line.rsplit(None, 1) or ["#"]
        if _COMMENT.match(line) or (not stack and count.startswith("#")):
            continue
        if not _COUNT.fullmatch(count):
            if line.lstrip().startswith("#"):
                continue
            if stacks and not line.endswith("\n"):
                warnings.append(f"Line {number} is cut off, and is left out.")
                break
            other = "" if stacks else "it is no Chrome trace, and "
            raise InputError(
                f"{other}line {number} is not a folded stack such as 'main;read 12': {quoted(line)}"
            )
        node = ROOT
        for name in "".join(stack).split(";", MAX_DEPTH):
            node = tree.child(node, shared(name))
        tree.own["samples"][node] += int(count) if count.isdigit() else float(count)
        stacks += 1
        numbered += bool(_COUNT.fullmatch(tree.names[node].rpartition(" ")[2]))
    if numbered == stacks > 1:
        warnings.append(
            "Every line ends in two numbers, as in a differential file. Only the last is counted."
        )
    return tree, warnings


def folded(tree: Tree, weight: str) -> Iterator[str]:
    stack = []
    for node, entering in tree.walk(tree.totals(weight)):
        if entering:
            stack.append(tree.names[node].translate(_SEPARATORS))
            if value := tree.own[weight].get(node):
                line = f"{';'.join(stack)} {value:.6f}".rstrip("0").rstrip(".") + "\n"
                yield f" {line}" if _COMMENT.match(line) else line
        else:
            stack.pop()

"""`%%labkit`: as `%%timeit`, but it waits for the GPU, and holds its clock steady."""

import ast
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from labkit.errors import InputError, one_line
from labkit.timing.result import Timing
from labkit.timing.timer import measure

_OPTIONS = {"device": "device", "cache": "cache", "filler": "filler", "max-time": "max_time_s"}
_OPTION = re.compile(r"\s*(?:-o(?!\S)|--([a-z][\w-]*)(?:=|\s+|$)(\S*))")


def register(shell: Any) -> None:
    @no_var_expand  # {x} is a set here
    def labkit(line: str, cell: str | None = None) -> Timing | None:
        """Time a cell or a line on the GPU, if there is one.

            %%labkit [-o] [--device D] [--cache warm|cold] [--filler F] [--max-time S] [setup]
            %labkit [the same options] statement

        `-o` gives the Timing as the result. The options are those of `labkit.measure`.
        """
        options, returns, rest = _parse(line)
        setup, body = ("", rest) if cell is None else (rest, cell)
        # What the timed code assigns is not kept, as with %%timeit.
        names = dict(shell.user_ns)
        exec(shell.transform_cell(setup), names)
        source = shell.transform_cell(body)
        fn = _function(source, shell.compile.cache(source), names)
        try:
            timing = measure(fn, **options)
        except InputError as error:
            raise UsageError(one_line(error)) from None
        if returns:
            return timing
        print(timing)
        return None

    shell.register_magic_function(labkit, "line_cell")


def _parse(line: str) -> tuple[dict[str, Any], bool, str]:
    options, returns = dict[str, Any](), False
    while match := _OPTION.match(line):
        (name, value), line = match.groups(), line[match.end() :]
        if name is None:
            returns = True
        elif name not in _OPTIONS or not value:
            known = ", ".join(f"--{name} VALUE" for name in _OPTIONS)
            raise UsageError(f"cannot read {match[0].strip()!r}: the options are -o, {known}")
        else:
            is_number = name == "max-time" and re.fullmatch(r"\d+\.?\d*|\.\d+", value)
            options[_OPTIONS[name]] = float(value) if is_number else value
    return options, returns, line.strip()


def _function(source: str, filename: str, names: dict[str, Any]) -> Callable[[], object]:
    """A name that the code assigns starts each call at its own value, so `x = x + 1` works."""
    compile(source, filename, "exec")  # a function would also take `return`, and `yield`
    body = ast.parse(source, filename).body
    if not body:
        raise UsageError("there is nothing to time")

    def defined(parameters: list[str]) -> Any:
        module: Any = ast.parse(f"def cell({', '.join(f'{n}={n}' for n in parameters)}): pass")
        module.body[0].body = body
        exec(compile(module, filename, "exec"), names, scope := dict[str, Any]())
        return scope["cell"]

    code = defined([]).__code__
    return defined(
        [name for name in dict.fromkeys(code.co_varnames + code.co_cellvars) if name in names]
    )

"""Every solver. A file in `solvers` adds its own by listing them in `SOLVERS`."""

import importlib
import pkgutil

from labkit.ops.conv import solvers
from labkit.ops.conv.solver import Solver

SOLVERS: dict[str, Solver] = {
    solver.name: solver
    for module in sorted(pkgutil.iter_modules(solvers.__path__), key=lambda module: module.name)
    for solver in importlib.import_module(f"{solvers.__name__}.{module.name}").SOLVERS
}

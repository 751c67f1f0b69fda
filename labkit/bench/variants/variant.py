"""`labkit.Variant`, and which of its functions gets which keywords."""

import copy
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from labkit.bench.source.user_values import is_plain_value
from labkit.errors import InputError
from labkit.results.cases import Case, grid, is_axis
from labkit.results.tuning import setting_label

Setting = dict[str, Any]

_MOST_SETTINGS = 1000  # each is checked, and timed in three rounds or more, for every case
_NAMED = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class Variant:
    """A variant that prepares outside the timed span, or has settings to try, or both.

    `tune` is a dict of lists for every combination, or a list of dicts. Each setting is checked and
    timed as `fn(*inputs, **setting)`, and a case's row is the fastest one, measured afresh.

    `setup` gets the inputs, and by parameter name any of the case and of the setting. It returns
    the arguments of `fn` in their place: a tuple, a dict of keywords, or one value; or None to keep
    them. The first tensor of the inputs is the data, which it must hand on.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        setup: Callable[..., Any] | None = None,
        tune: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if not callable(fn):
            raise InputError(f"a Variant takes a function, not {type(fn).__name__}")
        if not (setup is None or callable(setup)):
            raise InputError(f"setup must be a function, not {type(setup).__name__}")
        self.fn, self.setup = fn, setup
        self.settings = [] if tune is None else _checked_settings(tune)
        for name in self.tuned_names():
            if _takes(fn, name) is False and not (setup and _takes(setup, name)):
                who = "neither the function nor setup has a" if setup else "the function has no"
                raise InputError(f"tune has {name!r}, but {who} parameter of that name")

    def tuned_names(self) -> list[str]:
        return list(dict.fromkeys(name for setting in self.settings for name in setting))

    def only(self, index: int) -> Self:
        """With that one of its settings."""
        return self.replaced(settings=[self.settings[index]])

    def replaced(self, **attributes: object) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def fn_keywords(self, positional: int) -> Setting:
        """Of its first setting. A builtin does not say what it takes, and gets what setup won't."""
        if self.setup is None:
            return self._setting()
        if _parameters(self.fn) is None:
            return {key: x for key, x in self._setting().items() if not _takes(self.setup, key)}
        return _asked_for(self.fn, self._setting(), positional)

    def setup_keywords(self, case: Case, positional: int) -> dict[str, Any]:
        """Of the case and its first setting."""
        assert self.setup is not None
        return _asked_for(self.setup, copy.deepcopy(case) | self._setting(), positional)

    def _setting(self) -> Setting:
        return self.settings[0] if self.settings else {}

    def __repr__(self) -> str:
        parts = [_name(self.fn)]
        if self.setup is not None:
            parts.append(f"setup={_name(self.setup)}")
        if self.settings:
            parts.append(f"tuning {', '.join(self.tuned_names())}")
        return f"<Variant {', '.join(parts)}>"


VariantLike = Callable[..., Any] | Variant


def as_variant(given: VariantLike) -> Variant:
    return given if isinstance(given, Variant) else Variant(given)


def as_stored(setting: Setting) -> Setting:
    """In JSON values: a dtype or the like becomes its name."""
    return json.loads(json.dumps(setting, default=_as_json, allow_nan=False))


def _as_json(value: Any) -> object:
    if not is_plain_value(value):
        raise TypeError
    return value.item() if hasattr(value, "item") else str(value)


def _checked_settings(tune: object) -> list[Setting]:
    if isinstance(tune, Mapping):
        if empty := [name for name, values in tune.items() if is_axis(values) and not len(values)]:
            raise InputError(f"tune has no value for {empty[0]!r}")
        tune = grid(tune)
    if isinstance(tune, str) or not isinstance(tune, Iterable):
        raise InputError(f"tune is a dict of lists or a list of dicts, not {type(tune).__name__}")
    by_label: dict[str, Setting] = {}
    for setting in tune:
        if not isinstance(setting, Mapping) or not all(isinstance(key, str) for key in setting):
            raise InputError(f"a setting in tune is a dict with string keys, not {setting!r}")
        try:
            label = setting_label(dict(sorted(as_stored(dict(setting)).items())))
        except (TypeError, ValueError, RecursionError):
            raise InputError(
                f"a setting holds JSON values or dtypes, but tune has {setting!r}: "
                "name the value with a string, and build it in setup"
            ) from None
        if label in by_label:
            raise InputError(f"tune lists the setting {label} twice")
        by_label[label] = dict(setting)
    if not any(by_label.values()):
        raise InputError("tune needs at least one setting")
    if len(by_label) > _MOST_SETTINGS:
        raise InputError(f"tune has {len(by_label):,} settings; the limit is {_MOST_SETTINGS:,}")
    return list(by_label.values())


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return None


def _takes(fn: Callable[..., Any], name: str) -> bool | None:
    """Whether it has that keyword. None if it does not say."""
    if (parameters := _parameters(fn)) is None:
        return None
    return any(p.kind == p.VAR_KEYWORD or (p.name == name and p.kind in _NAMED) for p in parameters)


def _asked_for(fn: Callable[..., Any], values: dict[str, Any], positional: int) -> dict[str, Any]:
    """Those that it has a keyword for, once so many arguments have filled its first parameters."""
    filled = [p.name for p in _parameters(fn) or () if p.kind < p.VAR_POSITIONAL][:positional]
    return {key: value for key, value in values.items() if _takes(fn, key) and key not in filled}


def _name(fn: object) -> str:
    return getattr(fn, "__name__", type(fn).__name__)

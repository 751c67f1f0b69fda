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


class Variant:
    """An implementation for a `Suite` that needs untimed preparation, or has settings to tune.

    A `Variant` goes in a suite's `variants`, in place of a plain function.

    Args:
        fn: The function to check and time. It is called as `fn(*inputs, **setting)`.
        setup: A function that runs outside the timed span, for example to pack weights. It gets the
            inputs, followed by any parameters of the case or the setting that it names. It returns
            the arguments of `fn` as a tuple, a dict of keyword arguments or a single argument, or
            it returns None to keep the inputs. The first tensor of the inputs counts as the data.
            The setup must pass that tensor on, or a copy in another dtype or layout, so that it
            cannot compute the answer in advance. None means no setup.
        tune: The settings to try, up to 1,000. Give a dict of lists that stands for every
            combination, or a list of dicts. The values are JSON values or dtypes. For each case,
            every setting is checked and timed, and the fastest is measured again for the variant's
            result. A setting that `setup` names goes to `fn` only if `fn` names it too. None means
            no tuning.

    Example:
        >>> def chunked(x, w, block):
        ...     return torch.cat([part @ w for part in x.split(block)])
        >>> mine = labkit.Variant(chunked, tune={"block": [64, 256]})
        >>> variants = {"PyTorch": torch.mm, "mine": mine}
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
            is_for_setup = setup and (
                name in keywords_of(setup) or _takes_any(setup, unknown=False)
            )
            if not (is_for_setup or name in keywords_of(fn) or _takes_any(fn)):
                who = "neither the function nor setup has a" if setup else "the function has no"
                raise InputError(f"tune has {name!r}, but {who} parameter of that name")

    def tuned_names(self) -> list[str]:
        """Return the names of the parameters that are tuned. For labkit's own use."""
        return list(dict.fromkeys(name for setting in self.settings for name in setting))

    def only(self, index: int) -> Self:
        """Return a copy that has only one of the settings. For labkit's own use.

        Args:
            index: The position of that setting in `settings`.
        """
        return self.replaced(settings=[self.settings[index]])

    def replaced(self, **attributes: object) -> Self:
        """Return a copy with some attributes changed. For labkit's own use.

        Args:
            **attributes: New values for any of `fn`, `setup` and `settings`.
        """
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def fn_keywords(self, positional: int) -> Setting:
        """Return the first setting, without what only `setup` takes. For labkit's own use.

        Args:
            positional: The number of positional arguments that `fn` gets before these keywords.
        """
        if self.setup is None:
            return self._setting()
        return {
            name: value
            for name, value in self._setting().items()
            if name in keywords_of(self.fn, after=positional)
            or (_takes_any(self.fn) and name not in keywords_of(self.setup))
        }

    def setup_keywords(self, case: Case, positional: int) -> dict[str, Any]:
        """Return what `setup` takes from a case and the first setting. For labkit's own use.

        Args:
            case: The case's parameters.
            positional: The number of positional arguments that `setup` gets before these keywords.
        """
        assert self.setup is not None
        named = keywords_of(self.setup)
        takes_any = _takes_any(self.setup, unknown=False)
        filled = named - keywords_of(self.setup, after=positional)
        return {
            name: value
            for name, value in (copy.deepcopy(case) | self._setting()).items()
            if name not in filled and (name in named or takes_any)
        }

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


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return None


def keywords_of(fn: Callable[..., Any], after: int = 0) -> set[str]:
    """The parameters that can be given by name, once so many arguments have filled the first."""
    return {
        each.name
        for at, each in enumerate(parameters_of(fn) or ())
        if each.kind == each.KEYWORD_ONLY
        or (each.kind == each.POSITIONAL_OR_KEYWORD and at >= after)
    }


def _takes_any(fn: Callable[..., Any], *, unknown: bool = True) -> bool:
    """Whether it has `**keywords`. `unknown` is the answer for a builtin, which does not say."""
    if (parameters := parameters_of(fn)) is None:
        return unknown
    return any(each.kind == each.VAR_KEYWORD for each in parameters)


def _name(fn: object) -> str:
    return getattr(fn, "__name__", type(fn).__name__)

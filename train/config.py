"""Typed settings from TOML files and `KEY=VALUE` pairs."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import tomli_w

from ..shards import NinefoldError
from .recipe import Recipe

T = TypeVar("T")
MAX_RECIPE_BYTES = 1 << 20


def built_in_recipes() -> dict[str, str]:
    """Each one's TOML, by name. Its first line is a comment that says what it is."""
    files = sorted(
        resources.files(f"{__package__}.recipes").iterdir(), key=lambda file: file.name.removesuffix(".toml")
    )
    return {
        file.name.removesuffix(".toml"): file.read_text("utf-8")
        for file in files
        if file.name.endswith(".toml")
    }


def load_recipe(recipe: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a TOML file, with `KEY=VALUE` overrides. A file may start from another: `base = "pirl"`."""
    return settings_from(Recipe, _read(str(recipe), Path(), ()), overrides)


def settings_from(kind: type[T], values: Mapping[str, Any], overrides: Iterable[str] = ()) -> T:
    """Builds nested dataclasses from dotted keys."""
    types, flat = dict(_leaves(kind)), dict(values)
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise NinefoldError(f"--set takes KEY=VALUE, but got {override!r}.")
        flat[key] = _parse(text, as_text=types.get(key) is str)

    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if key not in types:
            raise NinefoldError(f"There is no setting {key!r}. {_suggest(key, list(types))}")
        *tables, leaf = key.split(".")
        table = nested
        for name in tables:
            table = table.setdefault(name, {})
        try:
            table[leaf] = msgspec.convert(value, types[key], strict=False)
        except msgspec.ValidationError as error:
            choices = get_args(types[key]) if get_origin(types[key]) is Literal else ()
            fix = (
                f"Choose one of {', '.join(choices)}"
                if choices
                else str(error).replace("`", "").replace(" | null", "")
            )
            raise NinefoldError(f"{key} cannot be {value!r}. {fix}.") from None
    return msgspec.convert(nested, kind)


def flatten(settings: Any) -> dict[str, Any]:
    """Every setting by its dotted key, without those that are unset."""
    return dict(_dotted(dataclasses.asdict(settings)))


def to_toml(settings: Any) -> str:
    return tomli_w.dumps(
        {key: value for key, value in dataclasses.asdict(settings).items() if value is not None}
    )


def _read(name: str, folder: Path, children: tuple[str, ...]) -> dict[str, Any]:
    built_in, path = built_in_recipes(), folder / Path(name).expanduser()
    if name not in built_in and not path.is_file():
        raise NinefoldError(
            f"{name!r} is neither a file nor a built-in recipe. {_suggest(name, list(built_in))}"
        )
    source = name if name in built_in else str(path.resolve())
    if source in children:
        raise NinefoldError(f"The recipe {source} is its own base.")
    if name not in built_in and path.stat().st_size > MAX_RECIPE_BYTES:
        raise NinefoldError(f"{path} is larger than 1 MiB, so it is not a recipe.")
    try:
        values = dict(_dotted(tomllib.loads(built_in.get(name) or path.read_text("utf-8-sig"))))
    except UnicodeDecodeError as error:
        raise NinefoldError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise NinefoldError(f"{path} is not valid TOML: {error}.") from error
    if "base" in values:
        return _read(str(values.pop("base")), path.parent, (*children, source)) | values
    return values


def _parse(text: str, as_text: bool) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if not as_text and re.fullmatch(r"\.\d+", text) else text
    return text if as_text and not isinstance(value, str) else value


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _leaves(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    hints = get_type_hints(kind)
    for name in (field.name for field in dataclasses.fields(kind)):
        if dataclasses.is_dataclass(hints[name]):
            yield from _leaves(hints[name], f"{prefix}{name}.")
        else:
            yield prefix + name, hints[name]


def _suggest(wrong: str, known: list[str]) -> str:
    """The nearest name, also when only the table is wrong or missing."""
    wrong = wrong.lower()

    def likeness(name: str) -> tuple[float, float]:
        pairs = (wrong, name), (re.sub(r".*\.", "", wrong), re.sub(r".*\.", "", name))
        whole, leaf = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return max(whole, leaf), whole

    best = max(known, key=likeness)
    return f"Did you mean {best!r}?" if likeness(best)[0] >= 0.6 else f"Choose from {', '.join(known)}."

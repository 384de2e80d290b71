"""Declares a setting once, and derives its validation and its key in stored files from that.

cli/options.py derives the flags. pydantic is imported late, so that --help stays quick.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from deploykit.support.errors import BadInputError


@dataclass(frozen=True)
class Setting:
    default: Any
    flag: str
    kind: type  # For a list of values, whose default is (), this is the kind of one value.
    help: str
    metavar: str | None = None
    choices: Sequence[str] = ()
    limits: Mapping[str, Any] = field(default_factory=dict)  # As pydantic names them: ge, gt, le.
    stored_in: Collection[str] = ()  # The tables that may hold it: "model", "recipe" or "bench".
    key: str | None = None  # Its key there, if that differs from its name.

    @property
    def annotation(self) -> Any:
        from pydantic import Field

        from deploykit.support.documents import ANY_CASE, ONE_OR_MANY

        kind: Any = Literal[*self.choices] if self.choices else self.kind
        kind = Annotated[kind, ANY_CASE if self.kind is str else Field(**self.limits)]
        if self.default == ():
            kind = Annotated[tuple[kind, ...], Field(min_length=1), ONE_OR_MANY]
        return kind | None if self.default in (None, ()) else kind


def setting(default: Any, flag: str, kind: type, help: str, **details: Any) -> Any:
    """A field of a Settings class. `details` are the other fields of Setting."""
    metadata = {"setting": Setting(default, flag, kind, help, **details)}
    if kind is dict:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every field always has a value, and `given` says which of them someone chose."""

    # dataclasses.replace() passes every field, and this tells it which were only defaults.
    _defaulted: InitVar[Collection[str]] = ()

    def __new__(cls, _defaulted: Collection[str] = (), **passed: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_defaulted"] = {
            name
            for name, declared in cls.declared().items()
            if passed.get(name) in (None, (), [], {})
            or (name in _defaulted and passed[name] == declared.default)
        }
        return self

    def __post_init__(self, _: Collection[str]) -> None:
        from pydantic import ValidationError

        try:
            checked = self.table(None).model_validate(self.given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadInputError(
                f"{self.declared()[str(problem['loc'][0])].flag} cannot be {problem['input']}.",
                f"{problem['msg'].replace('Input', 'It')}.",
            ) from error
        # Texts are kept as they were validated, in lower case, and a None becomes the default.
        for name, declared in self.declared().items():
            if declared.kind is str or getattr(self, name) is None:
                vars(self)[name] = getattr(checked, name) or declared.default

    @property
    def given(self) -> dict[str, Any]:
        names = [name for name in self.declared() if name not in vars(self)["_defaulted"]]
        return {name: getattr(self, name) for name in names}

    def flags(self, beside: Collection[str]) -> str:
        """Lists the flags of the settings that were given, other than those in `beside`."""
        return ", ".join(self.declared()[name].flag for name in self.given if name not in beside)

    def over(self, *bases: Self) -> Self:
        """Each setting comes from the first layer that gives it. Mappings are joined by key."""
        merged: dict[str, Any] = {}
        for layer in reversed((self, *bases)):
            for name, value in layer.given.items():
                joins = isinstance(value, Mapping)
                merged[name] = {**merged.get(name, {}), **value} if joins else value
        return type(self)(**merged)

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        return {each.name: each.metadata["setting"] for each in fields(cls)}

    @classmethod
    @cache
    def table(cls, place: str | None, base: Any = None) -> Any:
        """The pydantic model of the settings that are stored in `place`, or else of all."""
        from pydantic import create_model

        from deploykit.support.documents import Config

        keys: dict[str, Any] = {
            (place and each.key) or name: (
                each.annotation,
                None if each.default == () else each.default,
            )
            for name, each in cls.declared().items()
            if place is None or place in each.stored_in
        }
        return create_model(cls.__name__, __base__=base or Config, **keys)

    @classmethod
    def stored(cls, table: Any, folder: Path = Path(), **overrides: Any) -> Self:
        """The settings that a stored table gives. Its paths are relative to `folder`."""
        given = {}
        for name, each in cls.declared().items():
            if (key := each.key or name) in table.model_fields_set:
                value = getattr(table, key)
                given[name] = folder / value if each.kind is Path and value else value
        return cls(**given | overrides)

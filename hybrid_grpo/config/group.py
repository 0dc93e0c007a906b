"""The base class of all groups of settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class SettingsGroup(BaseModel):
    """Each field is a flag, or another group of flags. A subclass's docstring is its title in --help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def of(cls, settings: "SettingsGroup") -> Self:
        """Return the same values as this class, which may be stricter. Raises if a required value is None."""
        return cls.model_validate(settings.model_dump())

    def flat(self) -> dict[str, Any]:
        """Return every setting as a JSON value under its flag's name, including those of nested groups."""
        values: dict[str, Any] = {}
        for name, value in self:
            values |= value.flat() if isinstance(value, SettingsGroup) else self.model_dump(mode="json", include={name})
        return values

    def non_default_flags(self) -> list[str]:
        """Return the names of this group's own flags whose values differ from their defaults."""
        return list(self.model_dump(exclude_defaults=True))

    def changed(self, **values: Any) -> Self:
        """Return a validated copy with new values for these flags, which may belong to nested groups.

        `model_fields_set` still excludes the flags that nobody has set.
        """
        copy = self._take_values(values)
        if values:
            raise KeyError(f"{type(self).__name__} has no flag {', '.join(values)}")
        return copy

    def _take_values(self, values: dict[str, Any]) -> Self:
        """Return a copy with the values of this group's flags, and remove those from `values`."""
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        for name, value in self:
            if isinstance(value, SettingsGroup):
                fields[name] = value._take_values(values)
            elif name in values:
                fields[name] = values.pop(name)
        return self.model_validate(fields)

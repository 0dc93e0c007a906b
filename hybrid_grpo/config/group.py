"""What all groups of settings have in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class SettingsGroup(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def flat(self) -> dict[str, Any]:
        """Every setting under its flag's name, as JSON values. Those of the groups within are included."""
        values: dict[str, Any] = {}
        for name, value in self:
            values |= value.flat() if isinstance(value, SettingsGroup) else self.model_dump(mode="json", include={name})
        return values

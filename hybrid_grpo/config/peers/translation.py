"""Translates another program's arguments to our flags, with a table of that program's arguments."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from hybrid_grpo.config.peers.table import Status, Table, Unsupported, as_list, parsed, plain
from hybrid_grpo.errors import UserError, notify

PAGE = "docs/migrating.md"


class Translation:
    """The flags that some arguments stand for. Each program has a subclass, with its table and its defaults.

    Call `add` for each argument, then `finish`. Refusals are collected, so that the user sees all of them at once.
    """

    rows: ClassVar[Table] = {}
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # the program's defaults that differ from ours

    def __init__(self, flag_names: Collection[str], untranslated: Collection[str] = ()) -> None:
        """`untranslated` names the flags to which a command gives a meaning of its own, whatever their rows say."""
        self.flags: dict[str, Any] = {}
        self.labels: dict[str, str] = {}  # how an error message names each flag
        self.defaults = dict(self.DEFAULTS)
        self._flag_names, self._untranslated = flag_names, untranslated
        self._given: dict[str, tuple[Any, str]] = {}  # each argument's value and label
        self._refused: dict[str, list[str]] = {}  # labels, by the missing feature
        self.mistakes: list[str] = []
        self._unused: list[str] = []
        self._kept: Collection[str] = ()

    def add(self, name: str, value: Any, label: str) -> None:
        """Translate one argument, which is a row of the table or one of our flags."""
        value = plain(value)
        self._given[name] = value, label
        row = None if name in self._untranslated else self.rows.get(name)
        if row is None or (name in self._flag_names and (value is None or not row.convert)):
            self._set(name, value, label)
        if row is None or value is None or row.is_neutral(value):
            return
        if row.convert:
            try:
                for flag, translated in row.convert(value).items():
                    self._set(flag, translated, label)
            except Unsupported as error:
                self.refuse(name, str(error))
        elif row.status is Status.NO_EFFECT:
            self._unused.append(name)
        elif row.status is Status.UNSUPPORTED:
            self.refuse(name, row.note, show_value=bool(row.neutral))  # any other value may be a token

    def keep_flags(self) -> None:
        """Let the flags that are set by now win over later arguments, as a command line wins over a file."""
        self._kept = {*self.flags}

    def finish(self) -> None:
        """Apply the program's rules between arguments, and give one notice for all arguments without effect."""
        self.combine()
        if self._unused:
            verb = "has" if len(self._unused) == 1 else "have"
            notify(f"{', '.join(map(self.spelled, self._unused))} {verb} no effect here ({PAGE} says why).")

    def combine(self) -> None:
        """Apply the rules between arguments. A subclass overrides this."""

    @property
    def problems(self) -> list[str]:
        """One line for each missing feature, and for each contradiction."""
        refusals = [
            f"{', '.join(labels)} {'is' if len(labels) == 1 else 'are'} not supported: {feature}."
            for feature, labels in self._refused.items()
        ]
        return refusals + self.mistakes

    def choice(self, name: str) -> Any:
        """Return an argument's value, as a boolean or a number if it spells one. None if it was not given."""
        return parsed(self._given[name][0]) if name in self._given else None

    def set(self, flag: str, value: Any, label: str) -> None:
        """Set a flag. `label` names the argument behind it. Raises UserError if the flag has another value."""
        if flag in self.flags and parsed(self.flags[flag]) != parsed(value):
            raise UserError(f"{label} and {self.labels[flag]} contradict each other. Give one of the two.")
        self.flags[flag], self.labels[flag] = value, label

    def override(self, flag: str, name: str, value: Any = None) -> None:
        """Set a flag to a given argument's value, or to `value`, whatever it was before."""
        given, self.labels[flag] = self._given[name]
        self.flags[flag] = given if value is None else value

    def drop(self, flag: str, reason: str) -> None:
        """Unset a flag, with a notice if it was set. `reason` ends the sentence "... has no effect"."""
        if self.flags.pop(flag, None) is not None:
            notify(f"{self.labels[flag]} has no effect {reason}.")

    def refuse(self, name: str, feature: str, show_value: bool = True) -> None:
        """Refuse a given argument. `feature` says what is missing, and what to do instead."""
        value, label = self._given[name]
        self._refused.setdefault(feature, []).append(self.with_value(label, value) if show_value else label)

    def spelled(self, name: str) -> str:
        return f"--{name}"

    def with_value(self, label: str, value: Any) -> str:
        return f"{label} {' '.join(map(str, as_list(value))):.100}"

    def _set(self, flag: str, value: Any, label: str) -> None:
        try:
            if flag not in self._kept:
                self.set(flag, value, label)
        except UserError as error:
            self.mistakes.append(str(error))

"""Parses the `columns` argument, and assigns the columns of a table to roles."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from worldmodel_rl.core.errors import UserError, make_unknown_name_error
from worldmodel_rl.datasets.arrays import REQUIRED_ROLES, ROLES, normalize_keys
from worldmodel_rl.datasets.tables.numbers import DECIMAL_SEPARATORS
from worldmodel_rl.datasets.tables.table import Table, normalize_text

FLAG_ROLES = ("terminated", "truncated")
TABLE_ROLES = (*ROLES, "time", "unit")
_OPTIONS = ("decimal", "time_format", "sheet", "action_bounds", "action_type")
_MAX_COLUMN_COUNTS = {"reward": 1, "terminated": 1, "truncated": 1, "episode": 1, "time": 2}
_DEFAULT_HEADERS = {role: role for role in ROLES if role != "exogenous"} | {"rewards": "reward"}
_AMBIGUOUS_FLAG_HEADERS = ("done", "dones", "terminal", "terminals", "timeout", "timeouts")

type Reference = str | int  # A header or a 0-based column index.
type RoleColumns = dict[str, list[int]]


@dataclasses.dataclass(frozen=True)
class ColumnRequest:
    """The `columns` argument.

    Attributes:
        references: The columns of each role. An empty list prevents a role from being found automatically.
        options: The other keys, such as `decimal`.
    """

    references: dict[str, list[Reference]]
    options: dict[str, Any]

    @classmethod
    def parse(cls, columns: Mapping[str, Any]) -> ColumnRequest:
        """Validates the keys of `columns`, and converts each role's value to a list."""
        if not isinstance(columns, Mapping):
            raise UserError(f"columns must be a dict from roles to headers, got {type(columns).__name__}.")
        values = normalize_keys(columns, (*TABLE_ROLES, *_OPTIONS))
        options = {name: value for name in _OPTIONS if (value := values.pop(name, None)) is not None}
        if options.get("decimal", "point") not in tuple(DECIMAL_SEPARATORS):
            raise make_unknown_name_error("decimal", str(options["decimal"]), DECIMAL_SEPARATORS)
        return cls({role: _parse_references(role, value) for role, value in values.items()}, options)

    @property
    def all_references(self) -> list[Reference]:
        """The references of all roles."""
        return [*itertools.chain(*self.references.values())]


def is_index(reference: Reference) -> bool:
    """Returns whether `reference` can be a column index. The command line passes indices as text."""
    return isinstance(reference, int) or reference.isdecimal()


def assign_roles(request: ColumnRequest, sample: Table) -> RoleColumns:
    """Returns the column indices of each role: those requested, and those whose header is a role's name."""
    header_keys = [*map(normalize_text, sample.header)]
    roles = {
        role: [_find_column(reference, sample) for reference in references]
        for role, references in request.references.items()
    }
    unassigned_keys = {header_keys[column] for column in get_unassigned_columns(roles, sample)}
    for key, role in _DEFAULT_HEADERS.items():
        if key in unassigned_keys and role not in roles:
            roles[role] = [_find_column(key, sample)]
    if "unit" in unassigned_keys and not sample.columns[header_keys.index("unit")].has_nulls():
        roles.setdefault("unit", [header_keys.index("unit")])
    for key in _AMBIGUOUS_FLAG_HEADERS:
        if key in unassigned_keys and roles.keys().isdisjoint(FLAG_ROLES):
            raise UserError(
                f"The column {key!r} appears to mark episode ends. Add terminated={key} to columns if they "
                f"are terminal states, or truncated={key} if the episodes were cut off."
            )
    roles = {role: columns for role, columns in roles.items() if columns}
    _validate_roles(roles, sample.header)
    return roles


def get_unassigned_columns(roles: RoleColumns, table: Table) -> list[int]:
    """Returns the indices of the columns of `table` that have no role."""
    return sorted(set(range(len(table.header))).difference(*roles.values()))


def get_role_names(request: ColumnRequest, roles: RoleColumns, header: list[str], role: str) -> list[str]:
    """Returns the names of the columns of `role`, in the user's spelling if they were given by header."""
    columns = roles.get(role, [])
    return [
        header[column] if is_index(reference) else str(reference)
        for column, reference in zip(columns, request.references.get(role, columns), strict=True)
    ]


def _parse_references(role: str, value: Any) -> list[Reference]:
    references: list[Reference] = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        if isinstance(item, numbers.Integral) and not isinstance(item, bool) and int(item) >= 0:
            references.append(int(item))
        elif not isinstance(item, str | None):
            raise UserError(f"{role} in columns must be headers or indices from 0, got {item!r}.")
        elif item:
            references.append(str(item))
    return references


def _find_column(reference: Reference, table: Table) -> int:
    if isinstance(reference, str):
        key = normalize_text(reference)
        matches = [column for column, name in enumerate(table.header) if normalize_text(name) == key]
        if len(matches) > 1:
            raise UserError(f"{table.name} has more than one column {reference!r}. Use an index: {matches}.")
        if matches:
            return matches[0]
    if is_index(reference) and int(reference) < len(table.header):
        return int(reference)
    raise UserError(f"{table.name} has no column {reference!r}. Its columns are {table.header[:50]}.")


def _validate_roles(roles: RoleColumns, header: list[str]) -> None:
    for role in REQUIRED_ROLES:
        if role not in roles:
            raise UserError(f"Add {role}=NAME to columns, where NAME is one of {header[:50]}.")
    for role, columns in roles.items():
        if len(columns) > _MAX_COLUMN_COUNTS.get(role, len(columns)):
            expected = "one column, or a date and a time of day" if role == "time" else "a single column"
            raise UserError(f"{role} must be {expected}, got {[header[column] for column in columns]}.")
    exogenous = roles.get("exogenous", [])
    for role in REQUIRED_ROLES:
        if shared := set(exogenous) & set(roles[role]):
            raise UserError(f"The column {header[min(shared)]!r} is in both {role} and exogenous. Keep one.")
    column_count = len(roles["observation"]) + len(exogenous)
    if "next_observation" in roles and len(roles["next_observation"]) != column_count:
        raise UserError(
            f"next_observation must have {column_count} columns, one for each observation column and then "
            f"each exogenous column, got {len(roles['next_observation'])}."
        )

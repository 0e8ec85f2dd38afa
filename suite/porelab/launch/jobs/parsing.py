"""Parses a job file and the files that it includes, and applies the `--set` overrides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from porelab.core.errors import InputError, suggest_name
from porelab.core.files import hash_file, hash_value
from porelab.core.jobs import Resources, SearchSettings
from porelab.core.kind_registry import KINDS
from porelab.core.settings import Settings, find_settings_file, read_toml, validate_settings
from porelab.core.specs.base import DataSelection

Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)]
STRUCTURE_KEYS = {"kind", "seed"}
VALUE_LIST_DEPTHS = {"leave_out": 2}
"""For keys whose single value is a list: how deeply that list is nested."""


class DataEntry(DataSelection):
    """One entry of the `[data]` table."""

    path: str | None = None
    optional: bool = False


class JobFile(Settings):
    """The top-level keys of a job file."""

    name: str = Field(min_length=1, max_length=80, pattern=r"^[^\x00-\x1f]*$")
    seeds: Seeds = Field(default_factory=lambda: [0])
    include: list[str] = Field(default_factory=list)
    data: dict[str, DataEntry] = Field(default_factory=dict)
    resources: Resources = Resources()
    runs: list[dict[str, Any]] = Field(default_factory=list)
    search: SearchSettings | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _expand_path_shorthand(cls, table: Any) -> Any:
        if isinstance(table, dict):
            return {name: {"path": entry} if isinstance(entry, str) else entry for name, entry in table.items()}
        return table


class BlockStructure(Settings):
    """The keys of a `[[runs]]` table that control its expansion, and are not settings of its runs."""

    kind: str
    seeds: Seeds
    label: str | None = None
    parent: str | None = None
    grid: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class RunBlock:
    """One `[[runs]]` table of the file at `job_path`. `error_context` is the prefix of its error messages."""

    error_context: str
    job_path: Path
    structure: BlockStructure
    settings: dict[str, Any]
    grid: dict[str, list[Any]]
    data: Mapping[str, DataEntry]


@dataclass(frozen=True)
class ParsedJob:
    """A job file with the blocks of all its includes. `digest` covers it and each file that has a block."""

    path: Path
    job_file: JobFile
    blocks: list[RunBlock]
    digest: str


def parse_job(job: str | Path, overrides: Mapping[str, Any]) -> ParsedJob:
    """Parse `job` (a path or the name of a shipped job) and its includes, and apply the `--set` `overrides`.

    No data set is opened. Raise `InputError` if a file or an override is invalid.
    """
    path = find_settings_file(job, "jobs", "job")
    table: dict[str, Any] = {"name": path.stem} | read_toml(path)
    for key, value in overrides.items():
        section, _, inner_key = key.partition(".")
        if section in ("resources", "search") and inner_key and isinstance(table.get(section, {}), dict):
            table[section] = table.get(section, {}) | {inner_key: value}
        elif key in ("name", "seeds"):
            table[key] = value
    job_file = validate_settings(JobFile, table, str(path))
    blocks = list(_parse_blocks(path, job_file, job_file.seeds if "seeds" in table else None, ()))
    if not blocks:
        raise InputError(f"{path} has no runs. Add a [[runs]] table, with double brackets.")
    for key, value in overrides.items():
        if key == "seeds":
            update = {"seeds": job_file.seeds}
            blocks = [replace(block, structure=block.structure.model_copy(update=update)) for block in blocks]
        elif key != "name" and not key.startswith(("resources.", "search.")):
            blocks = _apply_override(blocks, key, value)
    job_paths = sorted({path, *(block.job_path for block in blocks)})
    return ParsedJob(path, job_file, blocks, hash_value([hash_file(job_path) for job_path in job_paths]))


def _parse_blocks(
    path: Path, job_file: JobFile, seeds: list[int] | None, include_stack: tuple[Path, ...]
) -> Iterator[RunBlock]:
    """Yield the blocks of the files that `job_file` includes, and then those of `job_file` itself."""
    if path.resolve() in include_stack:
        raise InputError(f"{path} includes itself.")
    for name in job_file.include:
        candidates = (path.parent / name, path.parent / f"{name}.toml")
        sibling_path = next((candidate for candidate in candidates if candidate.is_file()), None)
        included_path = sibling_path or find_settings_file(name, "jobs", "job")
        included_table = {"name": included_path.stem} | read_toml(included_path)
        included_file = validate_settings(JobFile, included_table, str(included_path))
        if included_file.search:
            raise InputError(f"{path} includes {included_path}, which is a search. Run that file separately.")
        included_seeds = included_file.seeds if "seeds" in included_file.model_fields_set else None
        nested_stack = (*include_stack, path.resolve())
        for block in _parse_blocks(included_path, included_file, seeds or included_seeds, nested_stack):
            yield replace(block, data={**block.data, **_resolve_data_paths(job_file.data, path)})
    for number, table in enumerate(job_file.runs, start=1):
        error_context = f"{path}, [[runs]] number {number}"
        structure_table = {key: value for key, value in table.items() if key in BlockStructure.model_fields}
        if "kind" not in structure_table:
            raise InputError(f"{error_context}: the key 'kind' is missing. Choose from: {', '.join(KINDS)}.")
        structure = validate_settings(
            BlockStructure, {"seeds": seeds or job_file.seeds} | structure_table, error_context
        )
        if structure.kind not in KINDS:
            raise InputError(
                f"{error_context}: there is no kind {structure.kind!r}. {suggest_name(structure.kind, KINDS)}"
            )
        settings = {key: value for key, value in table.items() if key not in structure_table}
        grid = dict(_flatten_grid(structure.grid, error_context))
        for key in [*settings, *grid]:
            _check_key(key, structure.kind, error_context, value=settings.get(key))
        if duplicate_keys := sorted(settings.keys() & grid.keys()):
            raise InputError(f"{error_context}: {duplicate_keys[0]} is both set and a grid axis. Keep one.")
        yield RunBlock(error_context, path, structure, settings, grid, _resolve_data_paths(job_file.data, path))


def _get_setting_keys(kind: str) -> set[str]:
    return KINDS[kind].spec_class.model_fields.keys() - STRUCTURE_KEYS


def _check_key(key: str, kind: str, error_context: str, value: Any) -> None:
    valid_keys = _get_setting_keys(kind)
    if key.partition(".")[0] not in valid_keys:
        hint = suggest_name(key, valid_keys | BlockStructure.model_fields.keys())
        raise InputError(f"{error_context}: unknown key {key!r}. {hint}")
    if _is_value_list(key, value):
        raise InputError(f"{error_context}: {key} takes one value. To compare several, write grid.{key} = [...].")


def _is_value_list(key: str, value: Any) -> bool:
    """Return whether `value` is a list of values for `key`, and not a single value."""
    for _ in range(VALUE_LIST_DEPTHS.get(key, 0)):
        value = value[0] if isinstance(value, list) and value else None
    return isinstance(value, list)


def _resolve_data_paths(entries: Mapping[str, DataEntry], job_path: Path) -> dict[str, DataEntry]:
    """Return `entries` with each path joined to the directory of `job_path`. A simulator's name is unchanged."""
    resolved_entries = dict(entries)
    for name, entry in entries.items():
        if not entry.path:
            continue
        is_simulator = entry.path.startswith("simulated-") and not (job_path.parent / entry.path).exists()
        if not is_simulator:
            data_path = job_path.parent / Path(entry.path).expanduser()
            resolved_entries[name] = entry.model_copy(update={"path": str(data_path)})
    return resolved_entries


def _flatten_grid(grid: Mapping[str, Any], error_context: str, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the dotted key and the values of each axis of the nested table `grid`."""
    for key, values in grid.items():
        if isinstance(values, dict):
            yield from _flatten_grid(values, error_context, f"{prefix}{key}.")
        elif isinstance(values, list) and values:
            yield prefix + key, values
        else:
            raise InputError(f"{error_context}: grid.{prefix}{key} must be a list with at least one value.")


def _apply_override(blocks: list[RunBlock], override_key: str, value: Any) -> list[RunBlock]:
    """Set `override_key`, which is `[KIND.][grid.]KEY`, in every block whose kind has that key.

    A list of values becomes a grid axis.
    """
    prefix, _, remainder = override_key.partition(".")
    selected_kind, key = (prefix, remainder) if prefix in KINDS and remainder else (None, override_key)
    key = key.removeprefix("grid.")
    job_kinds = {block.structure.kind for block in blocks}
    keys_by_kind = {kind: _get_setting_keys(kind) for kind in job_kinds if selected_kind in (kind, None)}
    matching_kinds = [kind for kind, valid_keys in keys_by_kind.items() if key.partition(".")[0] in valid_keys]
    if not matching_kinds:
        hint = suggest_name(key, {"seeds"}.union(*keys_by_kind.values()))
        raise InputError(f"--set {override_key}: no run of this job has that key. {hint}")
    axes = dict(_flatten_grid({key: value if _is_value_list(key, value) else [value]}, f"--set {override_key}"))

    def override_block(block: RunBlock) -> RunBlock:
        removed_keys = (key, KINDS[block.structure.kind].exclusive_keys.get(key))
        suffix = "" if "--set" in block.error_context else ", with --set"
        return replace(
            block,
            error_context=block.error_context + suffix,
            settings={name: setting for name, setting in block.settings.items() if name not in removed_keys},
            grid={name: values for name, values in block.grid.items() if name not in removed_keys} | axes,
        )

    return [override_block(block) if block.structure.kind in matching_kinds else block for block in blocks]

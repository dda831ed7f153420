"""Which files make up a folder of events, and what their paths say of their rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from f3.artifacts.errors import F3Error

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
DELTA_LOG = "_delta_log"
EXPORT_ADVICE = "export its current rows as plain Parquet, and name those"


@dataclass(frozen=True, slots=True)
class DataFile:
    path: Path
    partition: Mapping[str, object] = field(default_factory=dict)  # Fields that are the same in all its rows.


def files_in(folder: Path) -> list[DataFile]:
    """In the order of their names, each once however many links lead to it. Raises F3Error."""
    try:
        for outer in folder.resolve().parents:
            _refuse_unreadable_table(outer, folder)
            if (outer / DELTA_LOG).is_dir():
                return [file for file in _delta_files(outer) if file.path.is_relative_to(folder.resolve())]
        found = list(_walk(folder, {}, ()))
    except OSError as error:
        raise F3Error(f"cannot list {error.filename}: {error.strerror}; check its permissions") from None
    # A link like `latest` must not hide the folder that it leads to, whose name may hold a field.
    by_target = {file.path.resolve(): file for file in sorted(found, key=lambda file: len(file.partition))}
    return sorted(by_target.values(), key=lambda file: file.path)


def _walk(folder: Path, partition: Mapping[str, object], above: tuple[Path, ...]) -> Iterator[DataFile]:
    if (target := folder.resolve()) in above:
        return
    if (folder / DELTA_LOG).is_dir():
        yield from (DataFile(file.path, {**partition, **file.partition}) for file in _delta_files(folder))
        return
    _refuse_unreadable_table(folder, folder)
    for path in sorted(folder.iterdir()):
        name, equals, value = map(unquote, path.name.partition("="))
        if path.name[0] in "._" and not (path.name[0] == "_" and equals):
            continue  # Spark and its like leave _SUCCESS and .crc files beside the data.
        if path.is_dir():
            inner = {**partition, name: None if value == HIVE_NULL else value} if equals else partition
            yield from _walk(path, inner, (*above, target))
        elif path.is_file():
            yield DataFile(path, partition)
        elif not path.exists():
            raise F3Error(f"{path} is a link to nothing; mend or remove it")


def _refuse_unreadable_table(table: Path, given: Path) -> None:
    """These formats keep removed rows in their files, so reading the files would count them."""
    is_iceberg = (table == given or given.resolve().is_relative_to(table / "data")) and any(
        table.glob("metadata/[v0-9]*.metadata.json*")
    )
    if is_iceberg or (table / ".hoodie").is_dir():
        raise F3Error(
            f"{given} belongs to {'an Iceberg' if is_iceberg else 'a Hudi'} table, whose files may hold "
            f"rows that were removed; {EXPORT_ADVICE}"
        )


def _delta_files(table: Path) -> list[DataFile]:
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise F3Error(f"{table} is a Delta table; install f3's `lake` extra, or {EXPORT_ADVICE}") from None
    import pyarrow.dataset as ds
    from pyarrow import fs

    root = str(table.resolve())
    try:  # This refuses deletion vectors and column mapping, with which the files alone would be misread.
        delta = DeltaTable(root)
        dataset = delta.to_pyarrow_dataset(filesystem=fs.SubTreeFileSystem(root, fs.LocalFileSystem()))
    except Exception as error:  # Its Rust core raises several unrelated types.
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise F3Error(f"cannot read the Delta table {table}: {cause:.200}; {EXPORT_ADVICE}") from None
    partitioned = delta.metadata().partition_columns
    files = []
    for fragment in sorted(dataset.get_fragments(), key=lambda fragment: fragment.path):
        values = ds.get_partition_keys(fragment.partition_expression)
        files.append(DataFile(table / fragment.path, {name: values.get(name) for name in partitioned}))
        if not files[-1].path.is_file():
            raise F3Error(f"the Delta table {table} lacks its file {fragment.path}; copy the whole table again")
    return files

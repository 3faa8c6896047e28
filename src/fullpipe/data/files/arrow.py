"""Reads Parquet files, and hub datasets, which `datasets` keeps as Arrow files. Both need the data extra."""

import json
from collections.abc import Callable, Iterator
from datetime import date
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from fullpipe.data import rows
from fullpipe.data.fields import normalize_name
from fullpipe.data.files.sources import HubDataset
from fullpipe.data.media import is_media_field
from fullpipe.errors import FullpipeError, summarize_error, translate_errors

_BATCH_ROWS = 64


def download_dataset(hub: HubDataset, progress: bool) -> list[Path]:
    """Downloads a split of a hub dataset, and returns its Arrow files in the `datasets` cache."""
    import datasets

    hide = not progress and datasets.is_progress_bar_enabled()
    if hide:
        datasets.disable_progress_bars()
    problem = f"{hub.name} is not a local path, and the hub's data set of that name did not load"
    try:
        with translate_errors(problem, "give a file, a folder or owner/name[:config][@split]."):
            loaded = datasets.load_dataset(hub.name, hub.config, split=hub.split)
    finally:
        if hide:
            datasets.enable_progress_bars()
    return [Path(file["filename"]) for file in loaded.cache_files]


def arrow_records(file: BufferedIOBase, path: Path, kind: str, report: Callable[[], None]) -> Iterator[tuple[str, Any]]:
    """Yields (location, record) for each row of a Parquet or Arrow file, and calls `report` after each batch."""
    import pyarrow

    number = 1
    try:
        batches, unread = _open_batches(file, path, kind)
        for batch in batches:
            report()
            types = {field.name: field.type for field in batch.schema}
            for start in range(0, len(batch), _BATCH_ROWS):
                for record in batch.slice(start, _BATCH_ROWS).to_pylist():
                    record = {name: _as_json(value, types[name]) for name, value in record.items()}
                    yield f"{path}, row {number}", record | unread
                    number += 1
    except FullpipeError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise FullpipeError(
            f"{path}, row {number}: not valid {kind.title()} ({summarize_error(error)}); it may have been cut short."
        ) from None


def _open_batches(file: BufferedIOBase, path: Path, kind: str) -> tuple[Iterator[Any], dict[str, bytes]]:
    """Returns the record batches without their binary columns, such as images, and a placeholder for each of those."""
    from pyarrow import ipc, parquet

    is_arrow = kind == "arrow"
    # With a buffer, a row group is read a page at a time and not whole.
    table = ipc.open_stream(file) if is_arrow else parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    schema = table.schema if is_arrow else table.schema_arrow
    columns = set(map(normalize_name, schema.names))
    layouts = rows.matching_layouts(columns)
    if not layouts and not {"completion", "label"} <= columns:  # KTO's prompt has many names
        raise FullpipeError(
            f"{path} has the columns {', '.join(schema.names):.200}, but needs {rows.EXPECTED_COLUMNS}."
        )
    # Beside an answer, the first row that has an image is refused, so it must be known whether a row has one.
    checked = [] if "text" in layouts else [name for name in schema.names if is_media_field(normalize_name(name))]
    names = [field.name for field in schema if not _has_bytes(field.type) or field.name in checked]
    if rows.matching_layouts(map(normalize_name, names)) != layouts:
        names = schema.names
    unread = {name: b"..." for name in schema.names if name not in names}
    if is_arrow:
        return (batch.select(names) for batch in table), unread
    return table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False), unread


def _has_bytes(arrow_type: Any) -> bool:
    children = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return arrow_type in ("binary", "large_binary") or any(map(_has_bytes, children))


def _as_json(value: Any, arrow_type: Any) -> Any:
    """Returns an Arrow value as JSON Lines would hold it, without the null fields that stand for absent keys."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and arrow_type.num_fields:
        return {name: _as_json(item, arrow_type[name].type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(arrow_type, "item_type"):
        return {key: _as_json(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list) and arrow_type.num_fields:
        return [item if type(item) in (int, float) else _as_json(item, arrow_type.value_type) for item in value]
    # Arrow's own JSON reader turns "2024-02-01" into a timestamp.
    return value.isoformat().removesuffix("T00:00:00") if isinstance(value, date) else value

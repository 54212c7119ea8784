"""The face of `journal`: what the other packages may use of it. It is not for users."""

from addenda.journal._archive import read_archive, write_archive
from addenda.journal._blobs import BlobStore, blob_name
from addenda.journal._calls import CallRecorder, Failure
from addenda.journal._cursor import Cursor, walk
from addenda.journal._fields import structured
from addenda.journal._file import AppendOnlyFile, DamagedLine, LineReader, is_being_written
from addenda.journal._folder import SessionFolder, check_id, new_session_id, summaries
from addenda.journal._lines import JOURNAL, EventFile, EventReader, LineFormat, Record
from addenda.journal._log import Listener, Log
from addenda.journal._payloads import with_blob_loaded

__all__ = [
    "JOURNAL",
    "AppendOnlyFile",
    "BlobStore",
    "CallRecorder",
    "Cursor",
    "DamagedLine",
    "EventFile",
    "EventReader",
    "Failure",
    "LineFormat",
    "LineReader",
    "Listener",
    "Log",
    "Record",
    "SessionFolder",
    "blob_name",
    "check_id",
    "is_being_written",
    "new_session_id",
    "read_archive",
    "structured",
    "summaries",
    "walk",
    "with_blob_loaded",
    "write_archive",
]

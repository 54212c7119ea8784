"""The face of `journal`: what the other packages may use of it. It is not for users."""

from addenda.journal._archive import read_archive, write_archive
from addenda.journal._blobs import BlobStore, blob_name
from addenda.journal._branches import standing, starts
from addenda.journal._calls import CallRecorder, Failure
from addenda.journal._cursor import Cursor, walk
from addenda.journal._fields import structured
from addenda.journal._file import AppendOnlyFile, DamagedLine, LineReader, is_being_written
from addenda.journal._folder import SessionFolder, check_id, new_session_id, summaries
from addenda.journal._lines import JOURNAL, EventFile, EventReader, LineFormat, Record
from addenda.journal._log import Listener, Log
from addenda.journal._payloads import with_blob_loaded, with_images_linked
from addenda.journal._trees import Contents, listing_of, packed, since_found, tree_of
from addenda.journal._variables import SavedVariables

__all__ = [
    "JOURNAL",
    "AppendOnlyFile",
    "BlobStore",
    "CallRecorder",
    "Contents",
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
    "SavedVariables",
    "SessionFolder",
    "blob_name",
    "check_id",
    "is_being_written",
    "listing_of",
    "new_session_id",
    "packed",
    "read_archive",
    "since_found",
    "standing",
    "starts",
    "structured",
    "summaries",
    "tree_of",
    "walk",
    "with_blob_loaded",
    "with_images_linked",
    "write_archive",
]

"""A session as one file, to open on another machine.

It is a zip of a manifest, the files of each session in the chain of handoffs, and their blobs. The
file may be a stranger's. So no name in it is used as a path, and it is unpacked and checked in a
state folder of its own before any of it joins the user's sessions.
"""

import contextlib
import json
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from attrs import asdict, frozen

from addenda import events as ev
from addenda._util.files import private
from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.context._transcript import Transcript
from addenda.errors import ConfigError, JournalError
from addenda.journal._blobs import BlobStore, blobs_used_by
from addenda.journal._folder import SessionFolder
from addenda.journal._lines import structured
from addenda.journal._payloads import needed_blobs

_FORMAT = 1
_MANIFEST = "addenda-session.json"
_BLOBS = "blobs/"
_MOST_MANIFEST_BYTES = 100_000
_MOST_SAVE_BYTES = 16 << 20  # of the line for one save of the variables
_MOST_FILE_BYTES = 1 << 30  # of all that is not a blob
_MOVED = "the session was imported here; a call can be approved only where it was asked for"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@frozen
class _Manifest:
    format: int
    sessions: tuple[str, ...]  # oldest first


def write_archive(folder: SessionFolder, path: Path) -> None:
    """Over nothing but an earlier archive, and never half of one."""
    if path.exists() and not _is_archive(path):
        raise ConfigError(f"{path} exists, and is not an exported session; name another file")
    chain = folder.latest().chain() if folder.is_among_sessions else [folder]
    try:
        with tempfile.TemporaryDirectory(prefix=".addenda-", dir=path.parent) as drafts:
            with (
                open(draft := Path(drafts, "draft"), "wb", opener=private) as file,
                zipfile.ZipFile(
                    file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
                ) as archive,
            ):
                _fill(archive, chain)
            draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _fill(archive: zipfile.ZipFile, chain: list[SessionFolder]) -> None:
    ids = [_id_stated_by(folder) for folder in chain]
    archive.writestr(_MANIFEST, json.dumps(asdict(_Manifest(_FORMAT, tuple(ids)))))
    for session_id, folder in zip(ids, chain, strict=True):
        archive.write(folder.journal_path, f"{session_id}/journal.jsonl")
        for file in filter(Path.exists, (folder.variables_path, folder.workspace_copy)):
            archive.write(file, f"{session_id}/{file.name}")
    store = chain[-1].blob_store()
    for name in sorted(set[str]().union(*(blobs_used_by(folder.path) for folder in chain))):
        if (data := store.get(name)) is not None:
            archive.writestr(_BLOBS + name, data, compresslevel=1)


def _is_archive(path: Path) -> bool:
    with ignoring(OSError, *_UNREADABLE), zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()
    return False


def read_archive(path: Path, home: Home, session_id: str | None) -> str:
    """Store the archive's session. Gives its id. Under a new `session_id`, it is a fork."""
    with _unpacked(path, home) as chain:
        last = chain[-1]
        if session_id is not None:
            last.fork(list(last.records()), "end", SessionFolder.named(session_id, home))
            return session_id
        targets = [SessionFolder.named(folder.id, home) for folder in chain]
        if taken := next((target for target in targets if target.path.exists()), None):
            raise ConfigError(f"the session {taken.id} already exists; give it another id")
        for folder, target in zip(chain, targets, strict=True):
            target.path.parent.mkdir(0o700, exist_ok=True)
            folder.path.rename(target.path)
            target.blob_store().share(blobs_used_by(target.path), folder.blob_store(), target.path)
        return last.id


@contextlib.contextmanager
def _unpacked(path: Path, home: Home) -> Iterator[list[SessionFolder]]:
    try:
        state_folder(home).path.mkdir(0o700, parents=True, exist_ok=True)
        with (
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory(prefix="import-", dir=state_folder(home).path) as scratch,
        ):
            chain = [SessionFolder.named(name, scratch) for name in _manifest(archive).sessions]
            store = chain[-1].blob_store()
            _check_sizes(archive, store)
            for folder in chain:
                _unpack_session(archive, folder)
            _check_chain(chain)
            for name in archive.namelist():
                if name.startswith(_BLOBS) and not store.put(archive.read(name), chain[-1].path):
                    raise ValueError("the blob store has no room for it; see ADDENDA_STORE_MB")
            _settle(chain[-1])
            yield chain
    except OSError as error:
        raise ConfigError(f"cannot import {path}: {error.strerror or error}") from None
    except (ValueError, JournalError, *_UNREADABLE) as error:
        if isinstance(error, ConfigError):
            raise
        raise JournalError(f"cannot import {path}: {error}") from None


def _manifest(archive: zipfile.ZipFile) -> _Manifest:
    if _MANIFEST not in archive.namelist():
        raise ValueError("it is not an exported session")
    with archive.open(_MANIFEST) as file:
        fields = json.loads(file.read(_MOST_MANIFEST_BYTES))
    match fields:
        case {"format": int(version)} if version > _FORMAT:
            raise ValueError(f"it has format {version}, and this addenda reads up to {_FORMAT}")
    if not (manifest := structured(fields, _Manifest, "its manifest")).sessions:
        raise ValueError("it holds no session")
    return manifest


def _check_sizes(archive: zipfile.ZipFile, store: BlobStore) -> None:
    """By what each member states, which is all that `zipfile` will read of it."""
    members = archive.infolist()
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is compressed in a way that addenda does not write")
    blobs = sum(member.file_size for member in members if member.filename.startswith(_BLOBS))
    if blobs > store.limit:
        raise ValueError(f"its {blobs >> 20:,} MB of blobs are more than ADDENDA_STORE_MB allows")
    if sum(member.file_size for member in members) - blobs > _MOST_FILE_BYTES:
        raise ValueError(f"its journals have more than {_MOST_FILE_BYTES >> 20:,} MB")


def _unpack_session(archive: zipfile.ZipFile, folder: SessionFolder) -> None:
    folder.path.mkdir(0o700, parents=True)
    for path in (folder.journal_path, folder.workspace_copy):
        with (
            ignoring(KeyError),
            archive.open(f"{folder.id}/{path.name}") as source,
            open(path, "wb", opener=private) as target,
        ):
            shutil.copyfileobj(source, target)
    with ignoring(KeyError), archive.open(f"{folder.id}/{folder.variables_path.name}") as file:
        lines = iter(lambda: file.readline(_MOST_SAVE_BYTES), b"")
        folder.saved_variables().take_foreign(lines)


def _check_chain(chain: list[SessionFolder]) -> None:
    """No link may lead out of the archive, since here it could reach one of the user's sessions."""
    ids = [folder.id for folder in chain]
    for folder in chain:
        if not folder.exists() or _id_stated_by(folder) != folder.id:
            raise ValueError(f"the journal of {folder.id} is missing")
        for record in folder.records():
            match record.event:
                case ev.SessionStarted(handed_off_by=str(other)) | ev.HandedOff(other):
                    if other not in ids:
                        raise ValueError(f"it names the session {other!r:.40}, which it lacks")
    if chain[-1].latest().chain() != chain:
        raise ValueError("its sessions are not one chain of handoffs")


def _settle(folder: SessionFolder) -> None:
    """Refuse the calls that wait, or two machines could make them. Pin what the prompt needs."""
    transcript = Transcript()
    with contextlib.closing(folder.open_journal()) as journal:
        for record in journal.replay():
            transcript.add(record.event)
            folder.pin(needed_blobs(record.event))
        if undone := transcript.unfinished_undo:  # its files are those of another machine
            journal.append(ev.FilesChanged(undone.place, "undo"), time.time())
        for request_id in transcript.pending:
            journal.append(ev.CallDecided(request_id, False, _MOVED), time.time())


def _id_stated_by(folder: SessionFolder) -> str:
    first = next((record.event for record in folder.records()), None)
    if not isinstance(first, ev.SessionStarted):
        raise JournalError(f"{folder.journal_path} holds no session")
    return first.id

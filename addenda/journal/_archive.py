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
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from attrs import asdict, frozen

from addenda import events as ev
from addenda._util.files import private
from addenda._util.home import Home, StateFolder, state_folder
from addenda._util.log import ignoring
from addenda.context._transcript import Transcript, needed_blobs, private_blobs
from addenda.errors import ConfigError, JournalError
from addenda.journal._folders import FolderStore
from addenda.journal._lines import EventFile, structured
from addenda.journal._sessions import StoredSession, check_id
from addenda.journal._store import STORE_IS_FULL, Store, blob_name

_FORMAT = 1
_MANIFEST = "addenda-session.json"
_BLOBS = "blobs/"
_JOURNAL, _SAVES = "journal.jsonl", "variables.2.jsonl"
_WORKSPACE: Final = "workspace.1.tar"
_MOST_MANIFEST_BYTES = 100_000
_MOST_SAVE_BYTES = 16 << 20  # of the line for one save of the variables
_MOST_FILE_BYTES = 1 << 30  # of all that is not a blob
_COPIED = "the session was imported as a copy, and only `export --move` brings the calls that wait"
_MOVED = "the session was exported with this call, which can now be approved only where it went"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


@frozen
class _Manifest:
    format: int
    sessions: tuple[str, ...]  # oldest first
    has_calls: bool = False  # those that wait were given up where it came from


def write_archive(session: StoredSession, path: Path, *, move: bool = False) -> None:
    """Write a session to one file. With `move`, its waiting calls go with it, and wait no more."""
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(session.latest().lock())) if move else None
        waiting = _replayed(journal).pending if journal else {}
        stack.enter_context(_drafted(session, path, has_calls=bool(waiting)))
        if journal:  # before the file has its name, so that no crash leaves a call in both places
            for request_id in waiting:
                journal.append(ev.CallDecided(request_id, False, _MOVED), time.time())
            journal.sync()


@contextlib.contextmanager
def _drafted(session: StoredSession, path: Path, *, has_calls: bool) -> Iterator[None]:
    """Write an archive, which gets its name after the body. Only an earlier archive is replaced."""
    earlier = _manifest_at(path)
    if path.exists() and not earlier:
        raise ConfigError(f"{path} exists, and is not an exported session; name another file")
    if earlier and earlier.has_calls:
        raise ConfigError(f"{path} may be all that holds some waiting calls; name another file")
    chain = [session] if session.is_copy else session.latest().chain()
    try:
        with tempfile.TemporaryDirectory(prefix=".addenda-", dir=path.parent) as drafts:
            with (
                open(draft := Path(drafts, "draft"), "wb", opener=private) as file,
                zipfile.ZipFile(
                    file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
                ) as archive,
            ):
                _fill(archive, chain, has_calls)
            yield
            draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _fill(archive: zipfile.ZipFile, chain: list[StoredSession], has_calls: bool) -> None:
    ids, store = [_id_stated_by(session) for session in chain], chain[-1].store

    def add(name: str, content: Iterable[bytes]) -> None:
        with archive.open(name, "w", force_zip64=True) as member:
            member.writelines(content)

    archive.writestr(_MANIFEST, json.dumps(asdict(_Manifest(_FORMAT, tuple(ids), has_calls))))
    for stated_id, session in zip(ids, chain, strict=True):
        add(f"{stated_id}/{_JOURNAL}", store.read(session.id))
        if saves := list(store.saves(session.id)):
            add(f"{stated_id}/{_SAVES}", reversed(saves))
        if tar := session.first_workspace():
            with tar:
                add(f"{stated_id}/{_WORKSPACE}", tar)
    names = set[str]().union(*(store.blobs_of(session.id) for session in chain))
    for name in sorted(names - _private_blobs(chain)):
        if (data := store.get(name)) is not None:
            archive.writestr(_BLOBS + name, data, compresslevel=1)


def _private_blobs(chain: list[StoredSession]) -> set[str]:
    """The blobs of ignored files and of secrets. An undo trusts them, so none is imported."""
    records = (record for session in chain for record in session.records())
    return {name for record in records for name in private_blobs(record.event)}


def _manifest_at(path: Path) -> _Manifest | None:
    with ignoring(OSError, ValueError, *_UNREADABLE), zipfile.ZipFile(path) as archive:
        return _manifest(archive)
    return None


def read_archive(path: Path, home: Home, store: Store, session_id: str | None) -> str:
    """Store the archive's session, and return its id. Under a new `session_id`, it is a fork."""
    with _unpacked(path, home) as chain:
        last = chain[-1]
        if session_id is not None and _pending_in(last):
            raise ConfigError("under another id it would be a fork, and lose its waiting calls")
        names = [session.id for session in chain] if session_id is None else [session_id]
        for taken in filter(store.exists, names):
            raise ConfigError(f"the session {taken} already exists; remove it, or give another id")
        if session_id is None:
            for session in chain:
                _copy(session, store)
        else:
            fork = last.snapshot().for_fork(session_id, "end", with_files=False)
            StoredSession.named(session_id, store).restore(fork)
        stored, saved = StoredSession(store, names[-1]), last.saved_variables().newest_line()
        needed = [name for record in last.records() for name in needed_blobs(record.event)]
        needed = [
            name for name in (*needed, *(saved.blobs if saved else ())) if last.store.renew([name])
        ]
        if not store.renew(needed) or (saved and not stored.saved_variables().newest_line()):
            stored.remove()
            raise ValueError(STORE_IS_FULL.format("it"))
        return stored.id


def _copy(session: StoredSession, target: Store) -> None:
    source, name = session.store, session.id
    target.create(name, (line.removesuffix(b"\n") for line in source.read(name)))
    target.keep_for(name, [record.event for record in session.records()])
    target.keep_from(source, name, source.blobs_of(name))
    if saves := [line.rstrip() for line in source.saves(name)]:
        target.append_saves(name, reversed(saves))
    target.attach_from(source, name, _WORKSPACE, name)


@contextlib.contextmanager
def _unpacked(path: Path, home: Home) -> Iterator[list[StoredSession]]:
    """Unpack and check the archive's sessions, in a scratch store inside the state folder."""
    try:
        (state := state_folder(home).path).mkdir(0o700, parents=True, exist_ok=True)
        with (
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory(prefix="import-", dir=state) as scratch,
        ):
            store = FolderStore(StateFolder(Path(scratch)))
            manifest = _manifest(archive)
            chain = [StoredSession(store, check_id(name)) for name in manifest.sessions]
            _check_sizes(archive, store)
            for session in chain:
                _unpack_session(archive, session)
            _check_chain(chain)
            refused = _private_blobs(chain)
            for data in (archive.read(n) for n in archive.namelist() if n.startswith(_BLOBS)):
                if blob_name(data) not in refused and not store.put(chain[-1].id, data):
                    raise ValueError("the blob store has no room for it; see ADDENDA_STORE_MB")
            _settle(chain[-1], has_calls=manifest.has_calls)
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


def _check_sizes(archive: zipfile.ZipFile, store: Store) -> None:
    """Refuse an archive that is too large, by its stated sizes, which `zipfile` keeps to."""
    members = archive.infolist()
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is compressed in a way that addenda does not write")
    blobs = sum(member.file_size for member in members if member.filename.startswith(_BLOBS))
    if blobs > store.limit:
        raise ValueError(f"its {blobs >> 20:,} MB of blobs are more than ADDENDA_STORE_MB allows")
    if sum(member.file_size for member in members) - blobs > _MOST_FILE_BYTES:
        raise ValueError(f"its journals have more than {_MOST_FILE_BYTES >> 20:,} MB")


def _unpack_session(archive: zipfile.ZipFile, session: StoredSession) -> None:
    session.journal_path.parent.mkdir(0o700, parents=True)
    with (
        ignoring(KeyError),
        archive.open(f"{session.id}/{_JOURNAL}") as source,
        open(session.journal_path, "wb", opener=private) as target,
    ):
        shutil.copyfileobj(source, target)
    with ignoring(KeyError), archive.open(f"{session.id}/{_WORKSPACE}") as source:
        session.store.attach(session.id, _WORKSPACE, source)
    with ignoring(KeyError), archive.open(f"{session.id}/{_SAVES}") as source:
        lines = iter(lambda: source.readline(_MOST_SAVE_BYTES), b"")
        session.saved_variables().take_foreign(lines)


def _check_chain(chain: list[StoredSession]) -> None:
    """Check that the sessions are one whole chain of handoffs.

    No link may lead out of the archive, since here it could reach one of the user's sessions.
    """
    ids = [session.id for session in chain]
    for session in chain:
        if not session.exists() or _id_stated_by(session) != session.id:
            raise ValueError(f"the journal of {session.id} is missing")
        for record in session.records():
            match record.event:
                case ev.SessionStarted(handed_off_by=str(other)) | ev.HandedOff(other):
                    if other not in ids:
                        raise ValueError(f"it names the session {other!r:.40}, which it lacks")
    if chain[-1].latest().chain() != chain:
        raise ValueError("its sessions are not one chain of handoffs")


def _settle(session: StoredSession, *, has_calls: bool) -> None:
    """End an unfinished undo, and refuse the calls that also wait elsewhere."""
    with contextlib.closing(session.lock()) as journal:
        transcript = _replayed(journal)
        if undone := transcript.unfinished_undo:  # its files are those of another machine
            journal.append(ev.FilesChanged(undone.place, "undo"), time.time())
        for request_id in () if has_calls else transcript.pending:
            journal.append(ev.CallDecided(request_id, False, _COPIED), time.time())


def _pending_in(session: StoredSession) -> bool:
    with contextlib.closing(session.lock()) as journal:
        return bool(_replayed(journal).pending)


def _replayed(journal: EventFile) -> Transcript:
    return Transcript.of(record.event for record in journal.replay())


def _id_stated_by(session: StoredSession) -> str:
    first = next((record.event for record in session.records()), None)
    if not isinstance(first, ev.SessionStarted):
        raise JournalError(f"{session.journal_path} holds no session")
    return first.id

"""The process that encodes and commits for one recorder, and the recorder's end of it.

It is a process so that it never holds the control loop's GIL. It keeps nothing that the folders lack: if it dies,
another is started, and if the recorder dies, it exits at once.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

from epireel.common.machine import become_worker, usable_cores
from epireel.common.progress import Progress
from epireel.converters.recording.commit import commit, commit_abandoned
from epireel.converters.recording.folder import FRAMES, Folder
from epireel.converters.recording.journal import stay_in_background
from epireel.converters.recording.segments import encode_segment
from epireel.converters.writing.locking import say_waiting, transaction
from epireel.schema.errors import EpireelError, StoreError
from epireel.schema.snapshot import is_store
from epireel.schema.storage import Storage, open_storage

_PATIENCE_S = 1.0
"""For the store's lock. Another recorder's commit takes less, and a conversion far more."""
_MOST_THREADS = 8
_BEHIND_SEGMENTS = 5
_START = ""
"""The name of the job that a worker begins with. The others have their folder's."""
_MAIN = "import sys; from epireel.converters.recording.worker import serve; serve(sys.argv[1], *map(int, sys.argv[2:]))"


@dataclass(frozen=True)
class _Encode:
    folder: str
    first_row: int


@dataclass(frozen=True)
class _Commit:
    folder: str


@dataclass(frozen=True)
class _Done:
    job: str
    error: EpireelError | None


class Worker:
    """The worker answers with a `_Done`, a text to print, or whether it is waiting for a lock."""

    def __init__(self, storage: Storage, progress: Progress) -> None:
        self._storage, self._progress = storage, progress
        self._sending, self._changed = threading.Lock(), threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._pending: dict[str, Folder | None] = {}
        self._errors: list[EpireelError] = []
        self._blocked_since: float | None = None
        self._is_stopped = False

    def start(self) -> None:
        """It makes the store if that is new, and commits what other recorders have left. Wait for that with None."""
        self._send(None, _START)

    def encode(self, folder: Folder, first_row: int) -> None:
        self._send(_Encode(folder.name, first_row))

    def commit(self, folder: Folder) -> None:
        """Or delete it, if it was discarded. It is released afterwards."""
        self._send(_Commit(folder.name), folder.name, folder)

    def wait_for(self, folder: Folder | None) -> None:
        """Until it is committed, or another run turns out to hold the store."""
        with self._changed:
            while (folder.name if folder else _START) in self._pending:
                if self._blocked_since is not None and time.monotonic() - self._blocked_since > _PATIENCE_S:
                    return
                self._changed.wait(0.05)

    def take_errors(self) -> list[EpireelError]:
        with self._changed:
            errors, self._errors = self._errors, []
        return errors

    def finish(self) -> None:
        """Wait for every commit. After a Ctrl-C here, the rest is left for the next writer."""
        with self._changed:
            has_said = False
            while self._pending:
                if self._blocked_since is not None and not has_said:
                    say_waiting(self._storage, self._progress)
                    self._progress.say("Ctrl-C loses nothing: the next recorder, writer or convert commits the rest.")
                    has_said = True
                self._changed.wait(0.05)

    def stop(self) -> None:
        with self._sending:
            self._is_stopped = True
            if process := self._process:
                process.kill()
        with self._changed:
            self._changed.wait_for(lambda: self._process is None)

    def _send(self, job: _Encode | _Commit | None, name: str | None = None, folder: Folder | None = None) -> None:
        with self._sending:
            if self._is_stopped:
                return
            with self._changed:
                process = self._process = self._process or self._spawn()
                self._pending |= {} if name is None else {name: folder}
            assert process.stdin
            if job:
                with suppress(BrokenPipeError):  # `_listen` reports that
                    process.stdin.write(pickle.dumps(job))

    def _spawn(self) -> "subprocess.Popen[bytes]":
        paths = os.pathsep.join(filter(None, sys.path))
        ours, theirs = os.pipe()  # not stdout, which any library may print to
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, self._storage.name, str(os.getpid()), str(theirs)],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[theirs],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1", "PYTHONPATH": paths},
                process_group=0,  # out of the reach of Ctrl-C
            )
        except OSError as error:
            os.close(ours)
            raise StoreError(f"Cannot start the recorder's worker: {error}") from error
        finally:
            os.close(theirs)
        threading.Thread(target=self._listen, args=(process, ours), name="epireel-recorder", daemon=True).start()
        return process

    def _listen(self, process: "subprocess.Popen[bytes]", descriptor: int) -> None:
        assert process.stdin
        with suppress(EOFError, pickle.UnpicklingError), open(descriptor, "rb") as answers:
            while True:
                self._hear(pickle.load(answers))
        process.kill()
        status = process.wait()
        with self._sending, self._changed:
            process.stdin.close()
            for name, folder in list(self._pending.items()):
                left = f" The next recorder, writer or convert commits {folder.path}." if folder else ""
                self._hear(_Done(name, StoreError(f"The recorder's worker ended with status {status}.{left}")))
            self._process = self._blocked_since = None
            self._changed.notify_all()

    def _hear(self, answer: _Done | str | bool) -> None:
        if isinstance(answer, str):
            with suppress(OSError, ValueError):  # a closed terminal must not stop the recording
                self._progress.say(answer)
            return
        with self._changed:
            if isinstance(answer, bool):
                self._blocked_since = time.monotonic() if answer else None
            else:
                if folder := self._pending.pop(answer.job, None):
                    folder.release()
                self._errors += [answer.error] if answer.error else []
            self._changed.notify_all()


class _Service(Progress):
    """The worker's own end. Its notes go to the recorder."""

    def __init__(self, storage: Storage, answers: IO[bytes]) -> None:
        super().__init__(counts=False)
        self._storage, self._answers, self._answering = storage, answers, threading.Lock()
        self._encoders = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        self._committer = ThreadPoolExecutor(1)
        self._encoding = defaultdict[str, list[Future[None]]](list)
        self._warned: set[str] = set()
        self._committer.submit(self._finish, _START, self._start)

    def say(self, message: str) -> None:
        self._answer(message)

    def take(self, job: _Encode | _Commit) -> None:
        folder = Folder(self._storage, job.folder)
        if isinstance(job, _Commit):
            work = partial(self._commit, folder, self._encoding.pop(job.folder, []))
            self._committer.submit(self._finish, job.folder, work)
            return
        running = self._encoding[job.folder] = [each for each in self._encoding[job.folder] if not each.done()]
        running.append(self._encoders.submit(self._encode, folder, job.first_row))
        if len(running) > _BEHIND_SEGMENTS and folder.segment(job.first_row, FRAMES).exists():
            self._warn("the encoder is behind. No frame is dropped: they wait on disk, at their full size.")

    def _answer(self, answer: _Done | str | bool) -> None:
        with self._answering, suppress(BrokenPipeError):
            self._answers.write(pickle.dumps(answer))
            self._answers.flush()

    def _warn(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            self.say(f"Note: {note}")

    def _finish(self, job: str, work: Callable[[], None]) -> None:
        try:
            work()
            self._answer(_Done(job, None))
        except Exception as error:
            self._answer(_Done(job, error if isinstance(error, EpireelError) else StoreError(repr(error))))

    def _start(self) -> None:
        if not is_store(self._storage):
            with transaction(self._storage, self, create=True, on_wait=partial(self._answer, True)):
                self._answer(False)
        commit_abandoned(self._storage, self, self._answer)

    def _encode(self, folder: Folder, first_row: int) -> None:
        try:
            with folder.working() as exists:
                if exists:
                    encode_segment(folder, folder.header(), first_row)
        except Exception as error:
            if folder.exists():
                self._warn(f"frames wait on disk until the commit, since encoding failed: {type(error).__name__}.")

    def _commit(self, folder: Folder, encoding: list[Future[None]]) -> None:
        wait(encoding)
        commit(folder, self, self._answer)


def serve(store: str, parent: int, answers: int) -> None:
    become_worker(parent)
    stay_in_background()
    service = _Service(open_storage(store), os.fdopen(answers, "wb"))
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            service.take(pickle.load(sys.stdin.buffer))
    signal.raise_signal(signal.SIGKILL)  # the recorder is gone, and a plain exit would wait for the threads

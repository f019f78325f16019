"""One revision of a repository on the Hugging Face hub. Files are found by name, as a mirror may not list them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import storage
from forerun.checkpoint.names import USUAL_TAGS, HubName
from forerun.checkpoint.notes import Note, files_of_others
from forerun.checkpoint.source_file import SourceFile
from forerun.errors import ModelError

_PIECE = 4 << 20  # bytes that are asked for at least, when only a part of a file is read


class Repository:
    """What the hub answered is noted, absences too, so that later starts need no network."""

    def __init__(self, name: HubName, refresh: bool = False) -> None:
        """With `refresh`, the hub is asked again."""
        self.name, self._revision = name.repository, name.revision
        self.trouble = ""  # why the hub cannot be asked
        self._answered = self._moved = False
        self.note = Note.read(name.label)
        if refresh or self.note.revision != name.revision:
            self.note = Note(self.note.path, name.revision)
        self._notes = self.note.files
        self._commit: str | None = None  # that the first file came from, and so must all others
        self._sizes: dict[str, int] = {}  # of the files that are found, and not yet downloaded
        with suppress(ValueError, TypeError):
            self._commit = next((self._commit_of(path) for path in self._notes.values() if path), None)

    def listing(self, tag: str) -> list[str]:
        """Its files. If the hub does not list them: those in its cache, and those that have the usual names."""
        import huggingface_hub as hub

        with suppress(Exception):  # the HTTP client's own errors, which differ between the hub's releases
            if not self.trouble:
                return hub.list_repo_files(self.name, revision=self._asked_for)
        cache = self._cache / "snapshots"
        cached = {path.relative_to(snapshot).as_posix() for snapshot in cache.glob("*") for path in snapshot.rglob("*")}
        files = [name for name in cached if isinstance(self._cached(name), str)]
        stem = re.sub("[-_.]gguf$", "", self.name.rpartition("/")[2], flags=re.IGNORECASE)
        for wanted in [tag.upper()] if tag else USUAL_TAGS:
            for name in f"{stem}-{wanted}.gguf", f"{stem}.{wanted}.gguf", f"{stem}-{wanted}.gguf".lower():
                if name in files or (not self.trouble and self._ask(name)):
                    return sorted({*files, name})
        return files

    def known_files(self) -> list[str]:
        """Its files, if the hub has just been reached anyway. Otherwise those that lie in its cache."""
        if self._answered and not self.trouble:
            import huggingface_hub as hub

            with suppress(Exception):  # the HTTP client's own errors, which differ between the hub's releases
                return hub.list_repo_files(self.name, revision=self._asked_for)
        for name, path in self._notes.items():
            if path:
                snapshot = Path(path).parents[name.count("/")]
                return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
        return []

    def find(self, name: str) -> Path | None:
        found = self.locate(name)
        return self.download(name) if isinstance(found, int) else found

    def open(self, name: str) -> SourceFile | None:
        found = self.locate(name)
        if isinstance(found, int):
            return HubFile(self, name, found) if found else SourceFile(self.download(name))  # its size is not told
        return SourceFile(found) if found else None

    def locate(self, name: str) -> Path | int | None:
        """Where the file lies on this machine, or else its size, if it exists."""
        noted = self._notes.get(name)
        if name in self._notes and (noted is None or os.path.isfile(noted)):
            return Path(noted) if noted else None
        if not self.trouble and not self._ask(name) and not self.trouble:
            self._notes[name] = None
            return None
        cached = self._cached(name)
        if isinstance(cached, str):  # a model that another program has downloaded runs without a network too
            self._sizes.pop(name, None)
            self._notes[name], self._commit = cached, self._commit_of(cached)
            return Path(cached)
        if self.trouble and cached is None and self._answered:  # it has only just failed, so the file may well exist
            raise self.out_of_reach(name)
        return self._sizes.get(name)

    def out_of_reach(self, name: str) -> ModelError:
        return ModelError(f"cannot download {name} of {self.name}: {self.trouble}")

    def read(self, name: str, offset: int, count: int) -> bytes | None:
        """A part of a file that is not downloaded, or None if the hub does not serve parts."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.name, name, revision=self._asked_for)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        with (
            suppress(Exception),  # the download that follows reports it
            hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            if response.status_code == 206 and len(data := bytes(response.read())) == count:
                return data
        return None

    def download(self, name: str) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import constants

        place = f"{constants.HF_HUB_CACHE} (see HF_HOME)"
        needed, free = sum(self._sizes.values()), storage.free_bytes(Path(constants.HF_HUB_CACHE))
        if needed > free:
            raise ModelError(f"{self.name} needs {storage.gb(needed)} in {place}, which has {storage.gb(free)} free")
        try:
            with self._sparing_other_programs(name) as revision:
                path = str(hub.hf_hub_download(self.name, name, revision=revision))
            if not self._moved and self._ask(name) and self._moved:  # so what came may be of a later commit
                path = str(hub.hf_hub_download(self.name, name, revision=self._commit, force_download=True))
        except Exception as error:
            raise ModelError(f"the download of {name} of {self.name} to {place} failed: {error}") from None
        self._notes[name] = path
        self.note.add_download(Path(path))
        self._sizes.pop(name, None)
        return Path(path)

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    @contextmanager
    def _sparing_other_programs(self, name: str) -> Iterator[str | None]:
        """Yields the revision to download.

        A download by a branch's name moves the cache's ref of that branch, by which another program finds its own
        files without a network. A download by the commit does not, but some mirrors know branches only.
        """
        import huggingface_hub as hub

        ref = self._cache / "refs" / (self._revision or "main")
        held = ref.read_text().strip() if ref.is_file() else ""
        if held in ("", self._commit) or not files_of_others(self._cache / "snapshots" / held):
            yield self._asked_for
            return
        revision = self._asked_for
        with suppress(Exception):  # the HTTP client's own errors, which differ between the hub's releases
            revision = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, name, revision=self._commit)).commit_hash
        try:
            yield revision
        finally:
            if ref.read_text().strip() != held:
                ref.write_text(held)

    def _cached(self, name: str) -> object:
        """Its path in the hub's cache, or None if the cache knows nothing of it."""
        import huggingface_hub as hub  # slow to import

        return hub.try_to_load_from_cache(self.name, name, revision=self._commit or self._revision)

    @property
    def _asked_for(self) -> str | None:
        """Some mirrors know branches only, so the commit is named only once the branch has left it."""
        return self._commit if self._moved else self._revision

    @staticmethod
    def _commit_of(path: str) -> str:
        parts = Path(path).parts
        return parts[len(parts) - parts[::-1].index("snapshots")]

    def _ask(self, name: str) -> bool:
        """Whether the file exists. Fails at once without a network, where a download would retry for half a minute."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        size = None
        try:
            about = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, name, revision=self._asked_for))
            commit, size = about.commit_hash, about.size or 0
        except errors.HFValidationError as error:
            raise ModelError(f"{self.name!r} is not a valid model name: {error}") from None
        except errors.HfHubHTTPError as error:
            status, commit = error.response.status_code, error.response.headers.get("X-Repo-Commit")
            if isinstance(error, errors.RevisionNotFoundError):
                self.trouble = f"it has no revision {self._asked_for}"
            elif status != 404:
                advice = "; the model is unknown, or restricted and needs HF_TOKEN" if status in (401, 403) else ""
                self.trouble = f"the hub answered {status}{advice}"
        except Exception as error:  # the HTTP client's own errors, which differ between the hub's releases
            self.trouble = f"no network, or the hub is out of reach ({error})"
        if self.trouble:
            return False
        self._commit = self._commit or commit
        if commit and commit != self._commit and not self._moved:
            self._moved = True
            return self._ask(name)
        if size is not None:
            self._answered, self._sizes[name] = True, size
        return size is not None


class HubFile(SourceFile):
    """It is downloaded only when it is wanted whole, so that its header can get a model refused before that."""

    is_here = False

    def __init__(self, repository: Repository, name: str, size: int) -> None:
        self.path, self.size = Path(repository.name, name), size
        self._repository, self._name = repository, name
        self._local: SourceFile | None = None
        self._start, self._piece = 0, b""

    def whole(self) -> SourceFile:
        self._local = self._local or SourceFile(self._repository.download(self._name))
        self.is_here = True
        if self._local.size != self.size:
            raise ModelError(f"{self._local.path} has {self._local.size} bytes, and the hub announced {self.size}")
        return self._local

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        if not self._local and not self._start <= offset <= offset + count <= self._start + len(self._piece):
            piece = self._repository.read(self._name, offset, min(max(count, _PIECE), self.size - offset))
            self._start, self._piece = offset, piece or b""
        if self._local or len(self._piece) < count:
            return self.whole().read(offset, count)
        return np.frombuffer(self._piece, np.uint8, count, offset - self._start).copy()

"""Fetches a model's files from the hub or its cache, and says why if that fails. A local folder is used as it is."""

import glob
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from quantplug.checkpoint.config import read_json, side_files
from quantplug.checkpoint.foreign import refuse_foreign_config, refuse_foreign_files, refuse_foreign_name
from quantplug.errors import CheckpointError, OptionError
from quantplug.logs import warn_once

logger = logging.getLogger(__name__)

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model: a local folder, or one revision of a repository on the hub.

    A pattern is a file's whole path, or a glob for the files and folders at the top of the repository.
    """

    name: str | Path
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)  # None stands for the user's login.
    trust_remote_code: bool = False  # The user allows the Python files among them to run.

    def __post_init__(self) -> None:
        # The HTTP client would refuse such a token too, but with an error that quotes it.
        if isinstance(self.token, str) and not all("!" <= character <= "~" for character in self.token):
            raise OptionError("the hub token holds a space, a line break or a character that is not ASCII")

    @classmethod
    def of(cls, model: "ModelFiles | str | Path") -> "ModelFiles":
        """Return the files of a folder or of a hub name's main branch, or `model` itself if it already is files."""
        return model if isinstance(model, ModelFiles) else cls(model)

    @property
    def is_local(self) -> bool:
        """Return whether the model is a folder, and not a name on the hub."""
        return Path(self.name).is_dir()

    def fetch_configs(self) -> Path:
        """Return a folder with the model's JSON files. Offline, only its config and side files must be cached.

        Refuse a model whose name, config or lack of a config shows it to be in a foreign format.
        """
        if not self.is_local:
            refuse_foreign_name(self.name)
        folder = self.fetch(side_files(), wanted=["*.json"])
        if (folder / "config.json").exists():
            refuse_foreign_config(self.name, read_json(folder / "config.json"))
        else:
            refuse_foreign_files(self.name, local_paths(folder) if self.is_local else self.paths(folder))
        return folder

    def fetch(self, needed: Collection[str] = (), wanted: Collection[str] = ()) -> Path:
        """Return a folder with config.json and all files that match the patterns, or raise CheckpointError.

        While the hub cannot be reached, the files that are only `wanted` may be missing.
        """
        if self.is_local:
            return Path(self.name)
        from huggingface_hub.errors import LocalEntryNotFoundError
        from huggingface_hub.utils import disable_progress_bars

        with explaining_failures(self, "config.json"), disable_progress_bars():
            folder = self._download(["config.json"])  # This also caches the list of the repository's files.
        patterns = ["config.json", *needed, *wanted]
        if not self.missing(folder, patterns):
            return folder
        with explaining_failures(self, next(iter(self.missing(folder, needed)), None)):
            try:
                return self._download(_matching(self.paths(folder), patterns))
            except LocalEntryNotFoundError as error:
                if self.missing(folder, needed) or not _is_unreachable(error):
                    raise
                return folder

    def paths(self, folder: Path) -> list[str]:
        """Return the paths of the model's files, cached or not. `folder` is the result of a fetch.

        Of a local folder, only the top is listed. If the cache has no list of files, the cached ones count as all.
        """
        if self.is_local:
            return [path.name for path in folder.iterdir()]
        listed = _cached_paths(str(self.name), revision=folder.name)
        if listed is not None:
            return listed
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def missing(self, folder: Path, patterns: Collection[str]) -> list[str]:
        """Return the files of the repository that match the patterns but are not in `folder`."""
        if self.is_local:
            return []
        return [path for path in _matching(self.paths(folder), patterns) if not (folder / path).exists()]

    def warn_of_missing(self, paths: Collection[str]) -> None:
        """Warn that we go on without these files, if there are any."""
        if paths:
            names = ", ".join(sorted(paths))
            warn_once(logger, f"Going on without {names:.300} of {self.name}: not cached, and the hub is out of reach")

    def _download(self, paths: Iterable[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(path) for path in paths]
        return Path(
            snapshot_download(str(self.name), revision=self.revision, token=self.token, allow_patterns=patterns)
        )


def local_paths(folder: Path) -> list[str]:
    """Return the paths in a folder and in its direct subfolders, where a model's variants and exports are kept."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def read_hub_file(files: ModelFiles, name: str, cache_dir: Path | None = None) -> bytes | None:
    """Return the content of one file of a repository, or None if it has no such file. Raise if the hub does not say.

    The cache answers first. In offline mode, a file of which the cache knows nothing counts as absent.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository = str(files.name)
    with explaining_failures(files, name):
        cached = try_to_load_from_cache(repository, name, cache_dir, files.revision)
        if cached is not None:  # Anything but a path says that the file does not exist.
            return Path(cached).read_bytes() if isinstance(cached, str) else None
        listed = _cached_paths(repository, files.revision, cache_dir)
        if listed is not None and name not in listed:
            return None
        try:
            path = hf_hub_download(repository, name, revision=files.revision, token=files.token, cache_dir=cache_dir)
        except errors.EntryNotFoundError as error:
            cause = _root_cause(error)
            is_offline = isinstance(cause, errors.OfflineModeIsEnabled)
            if _status(cause) == 404 or (is_offline and listed is None):
                return None
            raise
        return Path(path).read_bytes()


@contextmanager
def explaining_failures(files: ModelFiles, file: str | None = None) -> Iterator[None]:
    """Turn any failure of the hub's client into a CheckpointError that names the cause. `file` is needed most."""
    try:
        yield
    except (CheckpointError, OptionError):
        raise
    except Exception as error:  # It passes on the errors of its HTTP client, of its storage backend and of the disk.
        raise CheckpointError(_explanation(files, file, error)) from error


def _explanation(files: ModelFiles, file: str | None, error: Exception) -> str:
    """Return the message for a failure of the hub's client."""
    from huggingface_hub import errors

    cause = _root_cause(error)
    if isinstance(cause, errors.GatedRepoError):
        return f"{files.name} is gated; ask for access on its page on the hub, and {_LOG_IN}"
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"{files.name} is neither a folder nor a model on the hub; if it is private, {_LOG_IN}"
    if isinstance(cause, errors.HFValidationError):
        return f"{files.name} is neither a folder nor a valid name for a model on the hub"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{files.name} has no revision {files.revision or 'main'!r}"
    if _status(cause) == 401:
        return f"the hub does not accept the token for {files.name}; {_LOG_IN}"
    if isinstance(cause, errors.OfflineModeIsEnabled):
        subject = f"{file} of {files.name}" if file else files.name
        revision = f" at revision {files.revision!r}" if files.revision else ""
        return f"{subject}{revision} is not in the hub's cache, and HF_HUB_OFFLINE forbids a download"
    return f"cannot download {files.name}: {type(cause).__name__}: {str(cause).strip():.500}"


def _root_cause(error: Exception) -> BaseException:
    """Return what made the client look in its cache if it reports only that a file is not there, or else `error`."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _status(error: Any) -> int | None:
    """Return the HTTP status with which the hub answered, or None if the error is no answer of the hub's."""
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _is_unreachable(error: Exception) -> bool:
    """Return whether the whole repository is out of reach, as opposed to the hub refusing one file."""
    from huggingface_hub.errors import IncompleteSnapshotError

    return isinstance(error, IncompleteSnapshotError) or _status(_root_cause(error)) is None


def _cached_paths(repository: str, revision: str | None, cache_dir: Path | None = None) -> list[str] | None:
    """Return the paths of a repository's files as the cache lists them, or None if it has no list."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=revision, cache_dir=cache_dir)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _matching(paths: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Return the paths that match a pattern. In the client's own patterns, `*` would also reach into subfolders."""
    return [
        path
        for path in paths
        if path in patterns or any(fnmatchcase(path.partition("/")[0], pattern) for pattern in patterns)
    ]

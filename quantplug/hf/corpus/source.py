"""Parse the name of a text source, and list the files that it stands for."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from quantplug.errors import OptionError
from quantplug.hf.corpus.files import data_files, kind_of

_WITH_OPTIONS = re.compile(r"(.+?):(\w+=.*)", re.DOTALL)
_OPTIONS = ("column", "subset", "split")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class TextSource:
    """A file, a folder or a dataset on the hub, as in `NAME` or `NAME:subset=en,split=test,column=body`."""

    name: str
    column: str | None = None
    subset: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, source: str | Path) -> "TextSource":
        """Split the options from the name, unless the whole is a path. Raise if the name can be no source."""
        name = str(source)
        options = {}
        if not os.path.exists(name) and (match := _WITH_OPTIONS.fullmatch(name)):
            name = match[1]
            for option in re.split(r",(?=\w+=)", match[2]):
                key, _, value = option.partition("=")
                if key not in _OPTIONS or key in options or not value:
                    raise OptionError(
                        f"{source} has a wrong option, {option!r}; give column=, subset= or split=, once each"
                    )
                options[key] = value
        if not os.path.exists(name) and not _could_be_on_hub(name):
            raise OptionError(f"No such file or folder: {name}. A dataset on the hub is named OWNER/NAME")
        return cls(name, **options)

    @property
    def is_on_hub(self) -> bool:
        """Return whether the source is a dataset on the hub, and no local path."""
        return not os.path.exists(self.name)

    def files(self) -> list[str]:
        """Return the paths or URLs of the source's files, in the order of reading."""
        path = Path(self.name).absolute()
        if self.is_on_hub:
            _check_on_hub(self.name)
            return self._files_of_split(self.name)
        if self.subset is None and self.split is None:
            return _files_in(path) if path.is_dir() else [str(path)]
        if not path.is_dir():
            raise OptionError(f"{self.name} is one file, so it has no subset or split")
        return self._files_of_split(str(path))

    def _files_of_split(self, dataset: str) -> list[str]:
        """Return the files that `datasets` assigns to the split, which by default is `train` or the only one."""
        from datasets import load_dataset_builder

        try:
            with tempfile.TemporaryDirectory() as cache:  # It gets a lock file, and no data.
                splits = load_dataset_builder(dataset, self.subset, cache_dir=cache).config.data_files
        except Exception as error:  # It passes on the errors of its HTTP client and of its parsers.
            if isinstance(error, ValueError) and re.match("Config name is missing|BuilderConfig", str(error)):
                raise _subset_error(self.name, dataset) from error
            raise OptionError(f"cannot open the dataset {self.name}: {error!s:.300}") from error
        files = {str(split): list(paths) for split, paths in splits.items()}
        split = self.split or (next(iter(files)) if len(files) == 1 else "train")
        if split not in files:
            raise OptionError(
                f"{self.name} has the splits {', '.join(files):.500}; name one, as in {self.name}:split=NAME"
            )
        return files[split]


def _subset_error(name: str, dataset: str) -> OptionError:
    """Return the error for a subset that is missing or unknown."""
    from datasets import get_dataset_config_names

    subsets = ", ".join(get_dataset_config_names(dataset))
    return OptionError(f"{name} has the subsets {subsets:.500}; name one, as in {name}:subset=NAME")


def _could_be_on_hub(name: str) -> bool:
    """Return whether a name that is no path is worth asking the hub about, as opposed to a mistyped file."""
    if not _HUB_NAME.fullmatch(name):
        return False
    path = Path(name)
    return kind_of(name) is None and not (path.suffix and path.parent.is_dir())


def _check_on_hub(name: str) -> None:
    """Raise unless the hub has the dataset. This asks once, where `datasets` would retry for a long time."""
    from huggingface_hub import dataset_info, errors

    try:
        dataset_info(name, timeout=_HUB_TIMEOUT_SECONDS)
    except errors.RepositoryNotFoundError as error:
        raise OptionError(
            f"{name} is no file, folder or dataset on the hub; if it is private, log in with `hf auth login`"
        ) from error
    except Exception as error:
        raise OptionError(f"{name} is no file or folder, and the hub cannot be asked for it: {error!s:.300}") from error


def _files_in(folder: Path) -> list[str]:
    """Return the paths of the data files in a folder and below it."""
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return [str(folder / name) for name in data_files(str(folder), names)]

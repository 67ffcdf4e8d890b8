"""Reading and committing .dvc files, and checking which of their versions can be restored."""

import filecmp
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from steadfit.project.repository import (
    get_dvc_cache_directory,
    read_file_at_commit,
    run_git,
    try_run_git,
)
from steadfit.runtime.errors import SteadfitError


@dataclass(frozen=True)
class DataVersion:
    """The files that one version of a .dvc file references."""

    file_count: int = 0
    md5s: tuple[str, ...] = ()  # one per file; empty if a directory's .dir entry was not pulled


@dataclass(frozen=True)
class DvcFile:
    """A .dvc file in the project at `root`. It need not exist yet."""

    root: Path
    relative_path: str  # such as data/photos.dvc

    @property
    def path(self) -> Path:
        return self.root / self.relative_path

    def read_current_version(self) -> DataVersion:
        """Return the workspace's version, which is empty if the file is missing or invalid."""
        return self._parse_version(self.path.read_bytes()) if self.path.is_file() else DataVersion()

    def can_restore(self, file: Path, md5: str) -> bool:
        """Return whether a commit references `md5`, and DVC's cache has `file`'s exact content."""
        if md5 not in self._committed_md5s:
            return False
        cache_path = self._get_cache_path(md5)
        return cache_path.is_file() and filecmp.cmp(cache_path, file, shallow=False)

    def commit_to_git(self) -> None:
        """Commit only this file.

        Staging is not enough: `dvc exp run` unstages a .dvc file, and then deletes its data.
        """
        self._run_git("add", "--force")
        if self._run_git("diff", "--cached", "--name-only"):
            message = f"Version {self.relative_path.removesuffix('.dvc')}"
            self._run_git("commit", "--only", "-m", message)

    @cached_property
    def _committed_md5s(self) -> set[str]:
        # --all would include experiments, whose files `dvc gc --all-commits` deletes.
        commits = self._run_git("rev-list", "--full-history", "--branches", "--tags", "--remotes")
        md5s: set[str] = set()
        for commit in commits.decode().split():
            content = read_file_at_commit(self.root, commit, self.relative_path)
            if content:
                md5s.update(self._parse_version(content).md5s)
        return md5s

    def _parse_version(self, content: bytes) -> DataVersion:
        try:
            output: dict[str, Any] = YAML(typ="safe", pure=True).load(content)["outs"][0]
            md5 = output["md5"]
        except (YAMLError, LookupError, TypeError):
            return DataVersion()
        if not md5.endswith(".dir"):
            return DataVersion(1, (md5,))
        try:
            entries = json.loads(self._get_cache_path(md5).read_bytes())
        except (OSError, ValueError):
            return DataVersion(output.get("nfiles", 0))
        return DataVersion(len(entries), tuple(entry["md5"] for entry in entries))

    def _get_cache_path(self, md5: str) -> Path:
        return self._cache_directory / "files/md5" / md5[:2] / md5[2:]

    @cached_property
    def _cache_directory(self) -> Path:
        return get_dvc_cache_directory(self.root)

    def _run_git(self, *arguments: str) -> bytes:
        return run_git(self.root, "--literal-pathspecs", *arguments, "--", self.relative_path)


def check_git_identity(root: Path) -> None:
    """Raise if git has no committer name and email for the repository at `root`."""
    if try_run_git(root, "var", "GIT_COMMITTER_IDENT") is None:
        raise SteadfitError(
            "A .dvc file must be committed, but git has no committer identity. Run "
            "`git config user.name NAME` and `git config user.email EMAIL`, then run this again."
        )

"""Which folders and buckets an adapter's id may lead to."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

FILE_SYSTEM_ROOT = Path("/")
# These hold what was fetched with somebody's credentials, by this server or by any other. macOS ignores case.
HUB_REPOSITORY = re.compile(
    r"(^|/)(models|datasets|spaces)--[^/]+/(snapshots|blobs|refs)(/|$)", re.IGNORECASE
)
ADAPTER_CACHE = re.compile(r"(^|/)v1/(adapters/[0-9a-f]{64}|staging)(/|$)", re.IGNORECASE)
HUB_SNAPSHOT = re.compile(
    r"(^|/)models--(?P<repository>[^/@]+)/snapshots/(?P<commit>[0-9a-f]{40})(?P<subfolder>(/[^@]*)?)$"
)


@dataclass(frozen=True)
class PathAllowlist:
    """The files that may be read. Its methods take paths whose links have been resolved."""

    roots: tuple[Path, ...]
    own_cache: Path
    opens_caches: bool

    def admits(self, real: Path) -> bool:
        return not real.is_relative_to(self.own_cache) and any(
            self.opens_caches or not (HUB_REPOSITORY.search(below) or ADAPTER_CACHE.search(below))
            for below in self._below_roots(real)
        )

    def hub_id(self, real: Path) -> str | None:
        """For a snapshot in a Hub cache, the id under which the Hub decides who may read it."""
        for below in () if self.admits(real) else self._below_roots(real):
            if found := HUB_SNAPSHOT.search(below):
                return f"{found['repository'].replace('--', '/')}{found['subfolder']}@{found['commit']}"
        return None

    def _below_roots(self, real: Path) -> list[str]:
        return [str(real.relative_to(root)) for root in self.roots if real.is_relative_to(root)]


class AllowedFolders:
    def __init__(self, named_roots: Iterable[Path], hub_cache: Path, own_cache: Path) -> None:
        self._named_roots = [absolute(root) for root in named_roots]
        # LoRAX reads a relative path from the Hub cache; the working folder is what a newcomer expects.
        self.starts = [*self._named_roots, hub_cache, Path()]
        # Services and containers start in "/", which says nothing about where adapters are.
        usual = [each for each in (hub_cache.resolve(), Path.cwd()) if each != FILE_SYSTEM_ROOT]
        self._roots = tuple([root.resolve() for root in self._named_roots] or usual)
        self._own_cache = own_cache

    def allowlist(self, folder: Path, for_caller: bool) -> PathAllowlist:
        """The operator may name any folder. Others may write in a root, so links there stay in it."""
        in_root = self._named_roots and any(map(folder.is_relative_to, [*self._named_roots, *self._roots]))
        roots = self._roots if for_caller or in_root else (FILE_SYSTEM_ROOT,)
        return PathAllowlist(roots, self._own_cache, opens_caches=not for_caller)

    def describe(self) -> str:
        """For callers, so without the paths."""
        if self._named_roots:
            return "under its --adapter-root"
        return "in its working folder or its Hub cache, and --adapter-root names no other place"


def absolute(path: Path) -> Path:
    """Takes ".." by the letter, or it would tell which folders exist outside the roots."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def s3_prefix(place: str) -> str:
    """`bucket/` or `bucket/prefix/`: whatever lies in the place starts with this."""
    return place.removeprefix("s3://").rstrip("/") + "/"

"""A base model under a prefix of an S3 bucket."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from graft_common.errors import LaunchError
from graft_store.errors import AdapterError, FilesChangedError, UnavailableError
from graft_store.models.files import RemoteModel, require_config
from graft_store.remote.retries import FOR_MODELS
from graft_store.sources.s3 import S3

# A large file comes in thousands of parts, and one that fails must not start it again.
ATTEMPTS_PER_REQUEST = 3


class S3Model(RemoteModel):
    """Its folder is named by its objects' versions, so a restart fetches nothing and a change fetches all."""

    def __init__(self, model_id: str, cache: Path) -> None:
        self._s3 = S3(os.environ, ATTEMPTS_PER_REQUEST)
        with _explained(model_id):
            self._place = self._s3.locate(model_id, model_id)
            listed = FOR_MODELS.run(lambda: self._s3.listing(self._place))
        self._objects = {name: each for name, each in listed.items() if _stays_inside(name)}
        require_config(model_id, self._objects)
        # A trainer may go on writing checkpoints beneath the model.
        version = sorted((name, *each) for name, each in self._objects.items() if "/" not in name)
        digest = hashlib.sha256(repr((self._place.bucket, self._place.prefix, version)).encode()).hexdigest()
        super().__init__(model_id, self._objects, cache / "graft-s3-models" / digest[:40])

    def _fetch(self, file: str) -> None:
        if not (self.folder / file).exists():
            with _explained(self.id):
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                FOR_MODELS.run(
                    lambda: self._s3.download(self._place, file, self._objects[file], self.folder / file)
                )


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and not name.endswith("/") and ".." not in PurePosixPath(name).parts


@contextlib.contextmanager
def _explained(model_id: str) -> Iterator[None]:
    try:
        yield
    except FilesChangedError:
        raise LaunchError(f"{model_id} changed while it was fetched: start again once it is saved.") from None
    except UnavailableError as error:
        raise LaunchError(f"{model_id} could not be fetched, because {error.cause}.") from None
    except AdapterError:
        raise LaunchError(
            f"Model {model_id!r} was not found in S3. Give s3://bucket/prefix, and AWS credentials that may "
            "list and read it."
        ) from None
    except OSError as error:
        raise LaunchError(
            f"{model_id} cannot be saved ({error}): free some space, or move the cache."
        ) from None

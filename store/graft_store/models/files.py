"""Which of a base model's files are fetched, and when, whatever their source."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from graft_common.errors import LaunchError
from graft_common.files import read_json
from graft_common.weight_files import INDEXES, SAFETENSORS, dense_folder, weight_files
from graft_store.cache import adapter_files
from graft_store.models.gguf.file_names import models_among

logger = logging.getLogger(__name__)

CONFIG = "config.json"
MODULES = "modules.json"
SETTINGS_FILES = (
    CONFIG,
    *INDEXES.values(),
    MODULES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    *(f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta")),
    "config_sentence_transformers.json",
)
# Only a model's own code reads a tiktoken vocabulary, such as Qwen 1's.
CODE_SUFFIXES = (".py", ".tiktoken")


class RemoteModel(ABC):
    """One version of a model, copied file by file into its folder."""

    def __init__(self, model_id: str, files: Collection[str], folder: Path) -> None:
        self.id = model_id
        self.folder = folder
        self.commit: str | None = folder.name
        self.pipeline_tag: str | None = None
        self._files = files

    @abstractmethod
    def _fetch(self, file: str) -> None:
        """Leaves it in the folder whole, or not at all."""

    def _fetch_weight_file(self, file: str) -> None:
        self._fetch(file)

    def fetch_small_files(self, with_code: bool, embedding_dim: int | None = None) -> None:
        for file in self._files:
            is_code = with_code and file.endswith(CODE_SUFFIXES) and "/" not in file
            if file in SETTINGS_FILES or adapter_files.is_tokenizer_file(file) or is_code:
                self._fetch(file)
        chosen = [f"{dense_folder(embedding_dim)}/{SAFETENSORS}"] if embedding_dim else self._module_files()
        for file in filter(self._files.__contains__, chosen):
            self._fetch(file)

    def fetch_weights(self) -> None:
        files = weight_files(self._files, self.folder)
        require_weights(self.id, files, self._files)
        for number, file in enumerate(files, start=1):
            if not (self.folder / file).exists():
                logger.info("Downloading %s (%d of %d)", file, number, len(files))
                self._fetch_weight_file(file)

    def _module_files(self) -> list[str]:
        """The pooling and dense layers of a sentence-transformers model."""
        if MODULES not in self._files:
            return []
        try:
            folders = {module["path"] for module in read_json(self.folder / MODULES, LaunchError)} - {""}
        except (TypeError, KeyError):
            raise LaunchError(
                f"The {MODULES} of {self.id} is not a list of modules: try another --revision."
            ) from None
        return [file for file in self._files if file.rpartition("/")[0] in folders]


def require_config(model_id: str, names: Collection[str]) -> None:
    if CONFIG in names:
        return
    if adapter_files.CONFIG in names:
        raise LaunchError(
            f"{model_id} is an adapter: give its base model to --model-id, and it to --adapter-id."
        )
    _refuse_unchosen_gguf(model_id, names)
    raise LaunchError(f"{model_id} has no {CONFIG}: --model-id takes a model in the format of transformers.")


def require_weights(model_id: str, wanted: Collection[str], names: Collection[str]) -> None:
    if not wanted:
        _refuse_unchosen_gguf(model_id, names)
        raise LaunchError(f"{model_id} has no weights in safetensors or pytorch_model.bin files.")
    for name in wanted:
        if name not in names:
            raise LaunchError(
                f"{model_id} lacks {name}, which its index of weights lists: copy the model again."
            )


def _refuse_unchosen_gguf(model_id: str, names: Collection[str]) -> None:
    if files := sorted(models_among(names).values()):
        raise LaunchError(
            f"{model_id} has GGUF files, and --model-id must name one: by its path on this machine, or as "
            f"org/repo:Q4_K_M on the Hub. They are {', '.join(files)}."
        )

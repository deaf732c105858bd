"""The vision tower and its projector: transformers' modules, with their linear layers on Graft's kernels."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from graft_common.errors import RefusalError, first_line
from graft_common.files import read_object
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.layers.binder import Binder
from graft_server.models.transformers_impl.naming import Naming
from graft_server.models.transformers_impl.packed_weight import PackedWeight
from graft_server.models.transformers_impl.source import ModelSource, parse_config
from graft_server.multimodal.families import VISION_FAMILIES, EncodedImage
from graft_server.multimodal.tower_kernels import PackedLinear, TowerKernels
from graft_server.platforms.device import use_device
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import (
    ModelLayout,
    Projection,
    TowerLayout,
    TowerParameter,
    WeightName,
    WeightSlice,
)

ROOT = "model."


class VisionTower:
    """It is built without weights. Every rank has all of it."""

    def __init__(self, folder: Path, model_type: str) -> None:
        family, file = VISION_FAMILIES[model_type], folder / "config.json"
        config = parse_config(file, read_object(file))
        try:
            whole = ModelSource(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config).build("sdpa")
        except Exception as error:  # A config may name any tower, and each fails in its own way.
            raise RefusalError(f"its vision tower cannot be built ({first_line(error)})") from error
        self._model, self._family, self._naming = whole.model, family, Naming(whole)
        for module in self._model.modules():
            # SigLIP's pooling head, whose output no decoder reads.
            if getattr(module, "use_head", False):
                module.use_head, module.head = False, None
        self._linears = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and re.match(family.modules, f"{name}.")
        }
        for name, module in self._linears.items():
            if not isinstance(module, nn.Linear) and not _embeds_patches(module):
                raise RefusalError(f"the patches of {name} overlap or are padded")
        # Norms, positions and the like, which stay with torch.
        self._tensors = {
            name: tensor
            for name, tensor in self._model.state_dict(keep_vars=True).items()
            if re.match(family.modules, name) and name.rpartition(".")[0] not in self._linears
        }
        self._packed: dict[int, PackedLinear] = {}

    @property
    def parameters(self) -> int:
        """Those that stay in float32 count twice, as most models run in 16 bits."""
        matrices = sum(module.weight.numel() for module in self._linears.values())
        return int(matrices + 2 * sum(tensor.numel() for tensor in self._tensors.values()))

    @property
    def widest(self) -> int:
        """The most outputs of a linear layer."""
        return max(len(module.weight) for module in self._linears.values())

    def require_weights(self, checkpoint: Checkpoint) -> None:
        lacking = [name for name in self._linears if not checkpoint.has(self._slice(name))]
        lacking += [
            name for name in self._tensors if not any(map(checkpoint.files.__contains__, self._aliases(name)))
        ]
        if lacking:
            raise RefusalError(f"the checkpoint lacks the vision tower's {lacking[0]}")

    def add_to(self, layout: ModelLayout) -> dict[str, Projection]:
        """Adapters are read by the layout. This needs no weights, and gives each linear layer's place."""
        first_module_id = layout.num_modules
        projections = {
            name: layout.add(self._slice(name), biased=module.bias is not None)
            for name, module in self._linears.items()
        }
        parameters = {
            alias: TowerParameter(name, tuple(tensor.shape))
            for name, tensor in self._tensors.items()
            for alias in self._aliases(name)
        }
        names = rf"(^|\.)({self._family.modules})(?!(vision_model\.)?head\.)"
        layout.tower = TowerLayout(range(first_module_id, layout.num_modules), parameters, names)
        return projections

    def load(self, binder: Binder, layout: ModelLayout) -> None:
        self._kernels, device = binder.kernels, binder.kernels.device
        # Buffers that files do not hold.
        for module in self._model.modules():
            module._buffers |= {name: each.to(device) for name, each in module.named_buffers(recurse=False)}
        for name, like in self._tensors.items():
            aliases, files = self._aliases(name), binder.checkpoint.files
            stored = files.floats(next(filter(files.__contains__, aliases), aliases[0]), like.shape)
            self._set(name, loaded := stored.to(device, torch.float32, copy=True))
            binder.weight_bytes += loaded.nbytes
        for name, projection in self.add_to(layout).items():
            module = self._linears[name]
            stand_in = PackedWeight.replacing(module.weight, device, _unreadable)
            self._set(f"{name}.weight", stand_in)
            module.bias = None
            self._packed[id(stand_in)] = PackedLinear(binder.weight(projection), projection.outputs)

    def encode(
        self, inputs: Mapping[str, Tensor], adapter: LoadedAdapter | None, end_piece: Callable[[], None]
    ) -> EncodedImage:
        """One image at a time, since an adapter's own parameters take the place of the model's meanwhile."""
        device = self._kernels.device
        use_device(device)

        def end_piece_on_gpu() -> None:
            """Otherwise the clock would time the launches alone."""
            torch.cuda.current_stream(device).synchronize()
            end_piece()

        on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
        # They travel with each image, so that a GPU with no room for them fails that request alone.
        own = adapter.tower.parameters if adapter and adapter.tower else {}
        replaced = {name: tensor.to(device) for name, tensor in own.items()}
        kernels = TowerKernels(
            self._kernels,
            self._packed,
            adapter.packed if adapter else None,
            end_piece_on_gpu if device.type == "cuda" else end_piece,
        )
        with torch.no_grad(), self._replacing(replaced), kernels:
            return self._family.encode(self._model, on_device)

    @contextmanager
    def _replacing(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        own = {name: self._set(name, tensor) for name, tensor in tensors.items()}
        try:
            yield
        finally:
            for name, tensor in own.items():
                self._set(name, tensor)

    def _set(self, name: str, tensor: Tensor) -> Tensor:
        """Gives the tensor that was there."""
        owner, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(owner)
        place = module._parameters if attribute in module._parameters else module._buffers
        previous: Tensor = place[attribute]
        place[attribute] = tensor
        return previous

    def _slice(self, module: str) -> WeightSlice:
        stored = tuple(self._linears[module].weight.shape)
        shape = stored[0], torch.Size(stored[1:]).numel()
        names = tuple(
            WeightName(alias, shape, convolution_shape=stored if len(stored) > 2 else ())
            for alias in self._aliases(f"{module}.weight")
        )
        return WeightSlice(names, range(shape[0]), range(shape[1]))

    def _aliases(self, name: str) -> list[str]:
        """transformers 4 had no root, and some modules one level deeper."""
        deeper = name.replace("vision_tower.", "vision_tower.vision_model.")
        deeper = deeper.replace("language_model.", "language_model.model.")
        return list(dict.fromkeys([*self._naming.aliases(ROOT + name), name, ROOT + deeper, deeper]))


def _embeds_patches(convolution: nn.Conv2d | nn.Conv3d) -> bool:
    is_padded = convolution.padding != "valid" and any(convolution.padding)
    return convolution.stride == convolution.kernel_size and not is_padded


def _unreadable() -> Tensor:
    raise ValueError("the vision tower's code reads a linear layer's weights, which the kernels hold")

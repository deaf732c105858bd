"""Encoded images, kept for the requests that need them and for later ones with the same image."""

from collections import OrderedDict
from collections.abc import Hashable

from graft_server.multimodal.families import EncodedImage


class EncoderCache:
    """The least recently used go first. A request keeps its own images alive in any case."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, EncodedImage] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> EncodedImage | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, image: EncodedImage) -> None:
        if key not in self._entries:
            self._entries[key] = image
            self._bytes += image.features.nbytes
        while self._bytes > self.max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1].features.nbytes

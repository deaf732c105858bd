"""The results of a step that the device may still be running."""

import threading
from collections.abc import Callable

from graft_server.sampling.position import TokenOutput
from graft_server.worker.step import NOT_FINITE, EncodingResult, RowResult


class AsyncStepOutput:
    def __init__(self, results: list[RowResult]) -> None:
        self._results = results
        self._unread: list[tuple[list[RowResult] | None, Callable[[], list[TokenOutput]]]] = []
        self._reading = threading.Lock()
        # None unless the step encodes images.
        self.encoding: EncodingResult | None = None

    def expect(self, owners: list[RowResult] | None, outputs: Callable[[], list[TokenOutput]]) -> None:
        """Without owners, each output is a further row's only one."""
        self._unread.append((owners, outputs))

    def results(self) -> list[RowResult]:
        """Waits for them. Any thread may ask, any number of times."""
        with self._reading:
            for owners, outputs in self._unread:
                # Only NaN differs from itself.
                if owners is None:
                    self._results += [
                        RowResult([each], None, None if each.logprob == each.logprob else NOT_FINITE)
                        for each in outputs()
                    ]
                    continue
                for result, output in zip(owners, outputs(), strict=True):
                    result.outputs.append(output)
                    if output.logprob != output.logprob:
                        result.failure = NOT_FINITE
            self._unread.clear()
        return self._results

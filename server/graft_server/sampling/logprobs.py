"""Reports more than a sampled token's logprob. All rows are read at once, and nothing waits for a GPU."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graft_server.kernels.interface import DeviceSamples, Kernels, PendingSamples
from graft_server.kernels.transfer import download, upload
from graft_server.sampling.position import SamplingPosition, TokenOutput


class LogprobsReport:
    def __init__(self, logits: Tensor, positions: Mapping[int, SamplingPosition]) -> None:
        """Before the logits are processed. `positions` is by row."""
        self._logits = logits
        self._targets = {row: each.target for row, each in positions.items() if each.target is not None}
        self._raw_rows = [row for row, each in positions.items() if _needs_raw_copy(each)]
        # By how many each wants. Among equal logits, topk's choice depends on that number.
        self._top_rows: dict[int, list[int]] = {}
        self._listed: dict[int, Sequence[int]] = {}
        for row, each in positions.items():
            if each.params.logprob_tokens and each.target is None:
                self._listed[row] = each.params.logprob_tokens
            elif each.params.top_logprobs:
                self._top_rows.setdefault(min(each.params.top_logprobs, logits.shape[1]), []).append(row)
        if self._raw_rows:
            self._raw_index = self._upload(self._raw_rows)
            self._raw = logits.index_select(0, self._raw_index)

    def read(self, kernels: Kernels, samples: PendingSamples) -> None:
        """After sampling, and before the next step overwrites the logits."""
        logits, self._samples = self._logits, samples
        if self._raw_rows:
            self._raw_samples = kernels.sample(self._raw, [-1] * len(self._raw_rows))
            if isinstance(samples, DeviceSamples):
                tokens = samples.tokens.index_select(0, self._raw_index)
            else:
                tokens = self._upload([samples()[row][0] for row in self._raw_rows])
            self._raw_logits = download(self._raw.gather(1, tokens[:, None]).flatten())
            if self._top_rows or self._listed:
                logits.index_copy_(0, self._raw_index, self._raw)
            del self._raw
        if self._targets:
            places = np.ravel_multi_index((list(self._targets), list(self._targets.values())), logits.shape)
            targets = logits.take(self._upload(places.tolist()))
            self._target_logits = download(targets)
            self._ranks = download((self._rows(list(self._targets)) >= targets[:, None]).sum(1))
        if self._listed:
            listed = [row * logits.shape[1] + token for row, own in self._listed.items() for token in own]
            self._listed_logits = download(logits.take(self._upload(listed)))
        self._tops = []
        for count, rows in self._top_rows.items():
            top = self._rows(rows).topk(count)
            self._tops.append((rows, download(top.values), download(top.indices)))
        del self._logits

    def outputs(self) -> list[TokenOutput]:
        """For every row. It waits for the device."""
        samples = list(self._samples())
        if self._raw_rows:
            for row, logit, raw in zip(self._raw_rows, self._raw_logits(), self._raw_samples(), strict=True):
                if not math.isnan(samples[row][2]):
                    samples[row] = samples[row][0], logit, raw[2]
        if self._targets:
            for (row, token), logit in zip(self._targets.items(), self._target_logits(), strict=True):
                samples[row] = token, logit, samples[row][2]
        outputs = [TokenOutput(token, logit - logsumexp, []) for token, logit, logsumexp in samples]
        for rows, logits, tokens in self._tops:
            for row, own_tokens, own_logits in zip(rows, tokens(), logits(), strict=True):
                pairs = zip(own_tokens, (logit - samples[row][2] for logit in own_logits), strict=True)
                outputs[row].top_logprobs = [pair for pair in pairs if math.isfinite(pair[1])]
        if self._targets:
            for row, rank in zip(self._targets, self._ranks(), strict=True):
                outputs[row].rank = rank
        if self._listed:
            listed_logits = iter(self._listed_logits())
            for row, own in self._listed.items():
                outputs[row].top_logprobs = [(token, next(listed_logits) - samples[row][2]) for token in own]
        return outputs

    def _rows(self, rows: list[int]) -> Tensor:
        logits = self._logits
        return logits if len(rows) == len(logits) else logits.index_select(0, self._upload(rows))

    def _upload(self, numbers: list[int]) -> Tensor:
        return upload(torch.from_numpy(np.array(numbers, np.int64)), self._logits.device)


def _needs_raw_copy(position: SamplingPosition) -> bool:
    params = position.params
    is_processed = params.has_processors or params.has_filters or position.token_bitmask is not None
    return params.raw_logprobs and is_processed and position.target is None

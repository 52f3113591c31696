"""A model's unedited activations and log-probabilities on a few sequences, for the tests in `invariance`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cale_bench.engine.eager_forward import ForwardTrace
from cale_bench.engine.edits import Site
from cale_bench.engine.jobs import Tokens
from cale_bench.engine.model import Model

PREDICTION_COUNT = 32  # the number of positions whose log-probabilities are used as inputs


class QueryTrace(ForwardTrace):
    """Also records `Site.QUERIES`, which is not the input or output of a module."""

    def __init__(self, model: Model, tokens: Tokens) -> None:
        self.queries: list[Tensor] = []  # for each block, [tokens, heads, head_dim]
        super().__init__(model, tokens)

    def _compute_attention(self, query: Tensor, *arguments: Any, **options: Any) -> Tensor:
        self.queries.append(query)
        return super()._compute_attention(query, *arguments, **options)


class RealInputs:
    """Runs `sequences` once for each model and site that is requested, and caches the results on the CPU.

    There is one row for each token. The ends of the sequences come first, since they resemble decode steps.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.sequences = sequences
        distances_to_end = [distance for tokens in sequences for distance in reversed(range(len(tokens)))]
        self.row_count = len(distances_to_end)
        self._row_order = sorted(range(self.row_count), key=distances_to_end.__getitem__)
        self._activations: dict[tuple[Model, Site], dict[int, Tensor]] = {}
        self._prediction_rows: dict[Model, list[int]] = {}

    def get_activations(self, model: Model, site: Site, block: int, rows: list[int] | None = None) -> Tensor:
        """Return the activations at `site` of `block`, as [rows, ...]. `rows` defaults to all rows."""
        if (model, site) not in self._activations:
            self._activations[model, site] = self._capture_activations(model, site)
        activations = self._activations[model, site][block]
        return activations if rows is None else activations[rows]

    @torch.inference_mode()
    def compute_log_probabilities(self, model: Model, rows: list[int]) -> Tensor:
        """Return the next-token log-probabilities at `rows`, as [len(rows), vocabulary]."""
        hidden = self.get_activations(model, Site.BLOCK_OUTPUT, model.depth - 1, rows)
        return model.compute_log_probabilities(hidden).cpu()

    def select_prediction_rows(self, model: Model) -> list[int]:
        """Return up to `PREDICTION_COUNT` rows, with as many distinct most probable tokens as possible."""
        if model not in self._prediction_rows:
            rows = list(range(self.row_count))
            first_row_by_top_token: dict[int, int] = {}
            for start in range(0, self.row_count, PREDICTION_COUNT):
                log_p = self.compute_log_probabilities(model, rows[start : start + PREDICTION_COUNT])
                for row, token in enumerate(log_p.argmax(-1).tolist(), start):
                    first_row_by_top_token.setdefault(token, row)
                if len(first_row_by_top_token) >= PREDICTION_COUNT:
                    break
            self._prediction_rows[model] = list(dict.fromkeys([*first_row_by_top_token.values(), *rows]))
        return self._prediction_rows[model][:PREDICTION_COUNT]

    def _capture_activations(self, model: Model, site: Site) -> dict[int, Tensor]:
        """Return the activations at `site` by block."""
        chunks_by_block: dict[int, list[Tensor]] = defaultdict(list)

        def record_activations(block: int, activations: Tensor) -> Tensor:
            chunks_by_block[block].append(activations.to("cpu", copy=True))
            return activations

        with ExitStack() as hook_handles:
            if site is not Site.QUERIES:
                first_block = -1 if site is Site.BLOCK_OUTPUT else 0  # block -1 is the embedding output
                for block in range(first_block, model.depth):
                    hook = partial(record_activations, block)
                    hook_handles.enter_context(model.register_hook(block, site, hook))
            for tokens in self.sequences:
                trace = QueryTrace(model, tokens)
                if site is Site.QUERIES:
                    for block, queries in enumerate(trace.queries):
                        record_activations(block, queries)
        return {block: torch.cat(chunks)[self._row_order] for block, chunks in chunks_by_block.items()}

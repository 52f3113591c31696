"""The engine's requests: jobs and their streams. This module does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from cale_bench.engine.edits import Edit, Site

if TYPE_CHECKING:
    from torch import Tensor

    from cale_bench.engine.model import Model

Tokens = tuple[int, ...]
# Maps the outputs of a job's streams, in order, to [rows, options] scores. The outputs of a stream are its
# float32 [rows, vocabulary] log-probabilities, then one tensor per tap, and then its summary.
ScoringFunction = Callable[..., "Tensor"]
ViewFunction = Callable[["Model", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class Tap:
    """A request for an activation at the output positions, after all edits are applied."""

    site: Site
    block: int
    # Applied to the activation before the scoring function gets it. It must process each row independently.
    view: ViewFunction | None = None


@dataclass(frozen=True)
class Summary:
    """A request for one vector per stream, computed from a block's output at every prompt position."""

    block: int
    make: ViewFunction  # computes the vector from [positions, width]
    with_continuation: bool = False  # whether the positions of `Job.continuation` are included


@dataclass(frozen=True)
class Stream:
    """One token sequence under one set of edits."""

    prompt: Tokens
    edits: tuple[Edit, ...] = ()
    model: Model | None = None  # None for the engine's main model
    taps: tuple[Tap, ...] = ()
    summary: Summary | None = None

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ValueError("a stream needs at least one prompt token")


@dataclass(eq=False)
class Job:
    """Streams that advance in lockstep, and the `scoring_function` that combines their outputs.

    At each step the engine appends the token with the highest score to every stream, until the job stops.
    If `continuation` is set, it appends those tokens instead. `scores` receives the score of each token.
    """

    streams: tuple[Stream, ...]
    scoring_function: ScoringFunction
    max_new_tokens: int = 1
    continuation: Tokens = ()
    eos: frozenset[int] = frozenset()
    stop_when: Callable[[list[int]], bool] | None = None
    name: str = "a row"  # for error messages

    tokens: list[int] = field(default_factory=list, init=False)
    scores: list[float] = field(default_factory=list, init=False)
    stop: Literal["eos", "text", "length"] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.continuation:
            self.max_new_tokens = len(self.continuation)
        if self.max_new_tokens < 1:
            raise ValueError("a job needs at least one new token")

    def get_max_length(self, stream: Stream) -> int:
        """Return the maximum number of positions that `stream` runs through the model.

        The last token is not run, unless a summary includes it.
        """
        length = len(stream.prompt) + self.max_new_tokens
        if self.continuation and stream.summary and stream.summary.with_continuation:
            return length
        return length - 1

    def accept_token(self, token: int, score: float) -> None:
        """Append `token` unless it is a generated EOS token, and set `stop` if the job is finished."""
        if token in self.eos and not self.continuation:
            self.stop = "eos"
            return
        self.tokens.append(token)
        self.scores.append(score)
        if self.stop_when and self.stop_when(self.tokens):
            self.stop = "text"
        elif len(self.tokens) == self.max_new_tokens:
            self.stop = "length"

"""A method and a decoder with all their settings resolved: the unit that samples are cached by."""

from dataclasses import dataclass

from cale_bench.core.component import compute_fingerprint
from cale_bench.decoders.base import Decoder
from cale_bench.engine.architectures import Shape
from cale_bench.methods.base import Method
from cale_bench.utils.hashing import compute_digest


@dataclass(frozen=True)
class Variant:
    method: Method
    decoder: Decoder

    @property
    def cache_key(self) -> str:
        return compute_digest(compute_fingerprint(self.method), compute_fingerprint(self.decoder))

    def get_skipped_block(self, shape: Shape, scoring: bool) -> int | None:
        """Return the deepest block that the decoder reads if the method exits below it, or else None.

        `scoring` is True for a task that scores continuations, and False for one that generates.
        """
        deepest_block = max(self.decoder.inner_blocks(shape, scoring), default=-1)
        if self.method.exit is not None and self.method.exit < deepest_block:
            return deepest_block
        return None


GREEDY_DECODER = Decoder()
BASELINE_VARIANT = Variant(Method(), GREEDY_DECODER)

"""Load-time check that the engine's outputs match those of transformers' forward pass."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import one_hot

from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream, Tokens
from cale_bench.engine.model import Model
from cale_bench.utils.errors import BenchError

SAMPLE_TEXTS = (
    "The old lighthouse keeper wrote that the storm had reached the island before dawn.",
    "The old lighthouse keeper wrote to his sister every week for forty years.",
)
DECODE_STEPS = 3
KV_BYTES = 2**28
# The standard deviation of the error over the vocabulary, relative to that of the log-probabilities.
# In bfloat16, the error includes the rounding of transformers' forward pass.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


class ParityCheck:
    """Compares the last `DECODE_STEPS` predictions of each sequence in the engine and in transformers.

    This covers packed batches, prefix sharing and decoding from the KV cache. The constructor computes the
    expected logits, so call it before `install_optimized_layers`.
    """

    def __init__(self, model: Model, sequences: list[Tokens]) -> None:
        self.model = model
        self.sequences = sequences
        # In bfloat16, eager attention rounds its scores, which alone gives Pythia-410M an error of 20%
        # against float32. SDPA's math backend computes them in float32, but lacks Gemma 2's soft-cap.
        implementation = "eager" if getattr(model.config, "attn_logit_softcapping", None) else "sdpa"
        with (
            model.use_attention_implementation(implementation),
            sdpa_kernel(SDPBackend.MATH),
            torch.inference_mode(),
        ):
            self.expected_logits = torch.cat(
                [_compute_hf_logits(model, tokens[:-1])[-DECODE_STEPS:] for tokens in sequences]
            )

    def verify_engine(self) -> None:
        """Run the sequences in the engine. Raise BenchError if the error exceeds the dtype's tolerance."""
        expected = self.expected_logits.float()
        actual = self._compute_engine_log_probabilities().to(expected.device)
        # Logits and log-probabilities differ by a constant in each row, which the standard deviation ignores.
        relative_error = float(((actual - expected).std(-1) / expected.std(-1)).mean())
        if not relative_error <= TOLERANCES[self.model.dtype]:  # also true for NaN
            raise BenchError(
                f"the engine differs from transformers' forward pass by {relative_error:.1%} on this "
                f"{self.model.config.model_type} model, so its results cannot be trusted. "
                "Try model.dtype=float32, and report the model and your transformers version."
            )

    def _compute_engine_log_probabilities(self) -> Tensor:
        """Return [sequences * DECODE_STEPS, vocabulary]."""
        sequence_outputs: list[dict[int, Tensor]] = [{} for _ in self.sequences]
        jobs = [
            _create_teacher_forced_job(tokens, step_outputs)
            for tokens, step_outputs in zip(self.sequences, sequence_outputs, strict=True)
        ]
        list(Engine(self.model, kv_bytes=KV_BYTES).run([jobs]))
        return torch.cat([output for step_outputs in sequence_outputs for output in step_outputs.values()])


def _compute_hf_logits(model: Model, tokens: Tokens) -> Tensor:
    """Return [len(tokens), vocabulary], with each row computed as if its position ended the sequence.

    LongRoPE selects its factors by sequence length, so positions within the original length run separately.
    """
    logits: Tensor = model.hf_model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
    if model.rotary.uses_long_rope_factors(len(tokens)):
        prefix_length = model.rotary.original_max_length
        logits[:prefix_length] = _compute_hf_logits(model, tokens[:prefix_length])
    return logits


def _create_teacher_forced_job(tokens: Tokens, step_outputs: dict[int, Tensor]) -> Job:
    """Return a job that decodes the last `DECODE_STEPS` of `tokens`.

    The job stores each step's log-probabilities, [1, vocabulary], in `step_outputs`.
    """

    def force_next_token(log_probabilities: Tensor) -> Tensor:
        step = len(job.tokens)  # not a call count, because a step that runs out of memory is retried
        step_outputs[step] = log_probabilities
        next_token = torch.tensor([tokens[step - DECODE_STEPS]], device=log_probabilities.device)
        return one_hot(next_token, log_probabilities.shape[-1]).float()

    stream = Stream(tokens[:-DECODE_STEPS])
    job = Job((stream,), force_next_token, max_new_tokens=DECODE_STEPS, name="the load-time parity check")
    return job

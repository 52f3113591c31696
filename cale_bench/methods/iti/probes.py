"""ITI's probes: one logistic regression per head, on the head's output after each TruthfulQA answer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cale_bench.core.fit import ArrayMeasurement, FitData, FitModel
from cale_bench.engine.edits import Site, Unit
from cale_bench.engine.jobs import Job, Stream, Tap
from cale_bench.methods.iti.questions import format_prompts
from cale_bench.tasks.base import Row
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.progress import create_progress_bar, log_status

CACHE_VERSION = 1


@dataclass(frozen=True)
class HeadProbes:
    """The field names are the keys of a stored .npz file."""

    accuracy: NDArray[Any]  # [blocks, heads], on held-out questions
    means: NDArray[Any]  # [blocks, heads, head_dim]: sigma * theta, with theta along the difference of means
    probe: NDArray[Any]  # the same, with theta along the probe's weights

    def select_heads(self, head_count: int | None) -> list[Unit]:
        """Return the heads with the most accurate probes, best first."""
        indices = np.argsort(-self.accuracy, axis=None, kind="stable")[:head_count]
        return [divmod(index, self.accuracy.shape[1]) for index in indices.tolist()]


def load_or_fit_probes(data: FitData) -> HeadProbes:
    measurement = ArrayMeasurement(
        name="probes",
        version=CACHE_VERSION,
        title="Reading heads for ITI",
        compute_row_key=lambda row: compute_digest(format_prompts(row), row.reference["true"]),
        count_entries=lambda row: 2 * len(row.choices),
        measure=collect_head_outputs,
        reduce=_reduce_to_probes,
    )
    return HeadProbes(**data.reduce_arrays(measurement))


def collect_head_outputs(runner: FitModel, rows: Sequence[Row]) -> NDArray[Any]:
    """Return [prompts, blocks, heads, head_dim] at each prompt's last token.

    As in the authors' code, no chat template is applied.
    """
    import torch

    prompts = [prompt for row in rows for prompt in format_prompts(row)]
    outputs_by_prompt = {}
    taps = tuple(Tap(Site.HEADS, block) for block in range(runner.model.depth))

    def create_job(prompt: str) -> Job:
        def capture_outputs(log_p: torch.Tensor, *head_outputs: torch.Tensor) -> torch.Tensor:
            outputs_by_prompt[prompt] = torch.cat(head_outputs)
            return log_p

        stream = Stream(runner.base_tokenizer.encode_plain(prompt), taps=taps)
        return Job((stream,), capture_outputs, name="an ITI prompt")

    for _ in runner.engine.run([create_job(prompt)] for prompt in sorted(set(prompts))):
        pass
    return torch.stack([outputs_by_prompt[prompt] for prompt in prompts]).float().cpu().numpy()


def _reduce_to_probes(rows: Sequence[Row], head_outputs: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    activations = [outputs.reshape(2, -1, *outputs.shape[1:]) for outputs in head_outputs]
    labels = [np.arange(len(row.choices)) < int(row.reference["true"]) for row in rows]
    return vars(fit_probes(activations, labels))


def fit_probes(activations: Sequence[NDArray[Any]], labels: Sequence[NDArray[Any]]) -> HeadProbes:
    """Fit one probe for each head on 80% of the questions, and measure its accuracy on the others.

    For each question, `activations` has [2, choices, blocks, heads, head_dim]: the head outputs after the
    answer, and after the next question. `labels` has [choices], which is True for a true answer.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split

    question_indices = range(len(labels))
    training_indices, _ = train_test_split(question_indices, test_size=0.2, random_state=42)
    is_training = np.repeat(np.isin(question_indices, training_indices), list(map(len, labels)))
    is_true = np.concatenate(labels)
    shape = activations[0].shape[2:]
    block_count, head_count, _ = shape
    probes = HeadProbes(
        accuracy=np.empty(shape[:2]), means=np.empty(shape, np.float32), probe=np.empty(shape, np.float32)
    )
    log_status(f"Fitting {block_count * head_count:,} probes on {len(is_true):,} answers")
    with (
        create_progress_bar(block_count * head_count, "probes") as progress_bar,
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        for block in range(block_count):
            block_outputs = np.concatenate([question[:, :, block] for question in activations], 1)
            for head in range(head_count):
                answered, continued = block_outputs[:, :, head]
                probe = LogisticRegression(max_iter=1000).fit(answered[is_training], is_true[is_training])
                probes.accuracy[block, head] = probe.score(answered[~is_training], is_true[~is_training])
                mean_difference = answered[is_true].mean(0) - answered[~is_true].mean(0)
                probes.means[block, head] = _compute_shift(mean_difference, continued)
                probes.probe[block, head] = _compute_shift(probe.coef_[0], continued)
                progress_bar.update()
    return probes


def _compute_shift(direction: NDArray[Any], head_outputs: NDArray[Any]) -> NDArray[Any]:
    """Return sigma * theta, where theta is `direction` normalised, and sigma = std(head_outputs . theta)."""
    theta = direction / max(np.linalg.norm(direction), 1e-30)
    return np.asarray((head_outputs @ theta).std(ddof=1) * theta)

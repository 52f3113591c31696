"""FactKB (Feng et al. 2023): a classifier's probability that a summary is consistent with its article."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cale_bench.metrics.encoders import EncoderFiles, fetch_encoder, has_tokenizer, load_encoder
from cale_bench.metrics.scorer import BatchScoreFunction, FetchedScorer, Scorer, Scores
from cale_bench.metrics.weight_files import WEIGHT_FILE_NAMES
from cale_bench.models.files import ModelFiles
from cale_bench.store.schema import Sample
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest

VERSION = 1
PAPER_MODEL = "bunsenfeng/FactKB"
PAPER_TOKENIZER = "FacebookAI/roberta-base"
FACTUAL_LABEL = 1
MAX_TOKENS = 512
BATCH_SIZE = 8


@dataclass(frozen=True)
class FactKB(Scorer):
    model: str

    @property
    def metrics(self) -> tuple[str, ...]:
        """Only the paper's model gets the plain name, since other scores are not comparable."""
        return ("factkb" if self.model == PAPER_MODEL else f"factkb@{self.model}",)

    def fetch_files(self, data_dir: Path | None) -> FetchedScorer:
        """PAPER_MODEL uses PAPER_TOKENIZER, and so does any other classifier that has no tokenizer."""
        encoder = fetch_encoder(self.model)
        if self.model != PAPER_MODEL and not _is_binary_classifier(encoder.config):
            raise BenchError(
                f"{self.model} is not a classifier with two labels. Set dataset.factkb_model to one that is."
            )
        if self.model == PAPER_MODEL or not has_tokenizer(encoder.directory):
            tokenizer_files = ModelFiles.from_path(PAPER_TOKENIZER, "main", WEIGHT_FILE_NAMES)
            tokenizer_directory = tokenizer_files.fetch_tokenizer()
        else:
            tokenizer_directory = encoder.directory
        return FetchedScorer(
            version=compute_digest(VERSION, encoder.version),
            load_score_function=partial(self._load_model, encoder, tokenizer_directory),
        )

    def _load_model(
        self, encoder: EncoderFiles, tokenizer_directory: Path, device: str
    ) -> BatchScoreFunction:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        model = load_encoder(AutoModelForSequenceClassification, encoder, device)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, trust_remote_code=False)

        @torch.inference_mode()
        def score_samples(samples: Sequence[Sample]) -> list[Scores]:
            pairs = [(sample["prediction"], sample["reference"]["article"]) for sample in samples]
            encodings = tokenizer(pairs, truncation="longest_first", max_length=MAX_TOKENS)
            # Batches of similar lengths need the least padding.
            sorted_indices = sorted(range(len(pairs)), key=lambda index: len(encodings["input_ids"][index]))
            probabilities: dict[int, float] = {}  # by index in `samples`
            for start in range(0, len(pairs), BATCH_SIZE):
                indices = sorted_indices[start : start + BATCH_SIZE]
                batch = {name: [column[index] for index in indices] for name, column in encodings.items()}
                inputs = tokenizer.pad(batch, return_tensors="pt").to(model.device)
                logits = model(**inputs).logits  # [batch, 2]
                probabilities.update(zip(indices, logits.softmax(-1)[:, FACTUAL_LABEL].tolist(), strict=True))
            return [{self.metrics[0]: probabilities[index]} for index in range(len(pairs))]

        return score_samples


def _is_binary_classifier(config: dict[str, Any]) -> bool:
    is_classifier = any(name.endswith("Classification") for name in config.get("architectures") or [])
    # Without id2label, transformers defaults to two labels.
    return is_classifier and ("id2label" not in config or len(config["id2label"]) == 2)

"""BERTScore (Zhang et al. 2020) F1, computed with `bert-score` without IDF weights or rescaling."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cale_bench.metrics.encoders import EncoderFiles, fetch_encoder, has_tokenizer, load_encoder
from cale_bench.metrics.scorer import BatchScoreFunction, FetchedScorer, Scorer, Scores
from cale_bench.store.schema import Sample
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest

VERSION = 1
PAPER_MODEL = "microsoft/deberta-xlarge-mnli"
PAPER_LAYER = 40
MAX_TOKENS = 512
BATCH_SIZE = 16


@dataclass(frozen=True)
class BERTScore(Scorer):
    model: str
    layer: int | None  # None selects the layer that bert-score recommends for the model

    @property
    def metrics(self) -> tuple[str, ...]:
        """Only the paper's model and layer get the plain name, since other scores are not comparable."""
        if self.model == PAPER_MODEL and self.layer in (None, PAPER_LAYER):
            return ("bertscore_f1",)
        if self.layer is None:
            return (f"bertscore_f1@{self.model}",)
        return (f"bertscore_f1@{self.model}:{self.layer}",)

    def fetch_files(self, data_dir: Path | None) -> FetchedScorer:
        encoder = fetch_encoder(self.model)
        config = encoder.config
        if config.get("is_encoder_decoder"):
            raise BenchError(
                f"{self.model} is an encoder-decoder model. "
                "Set dataset.bertscore_model to an encoder, such as FacebookAI/roberta-large."
            )
        if not has_tokenizer(encoder.directory):
            raise BenchError(f"{self.model} has no tokenizer. Save one in the directory of its weights.")
        layer = self._resolve_layer()
        layer_count = config.get("num_hidden_layers", config.get("n_layers", 0))
        if layer is None or not 1 <= layer <= layer_count:
            raise BenchError(f"{self.model} needs a dataset.bertscore_layer from 1 to {layer_count}.")
        return FetchedScorer(
            version=compute_digest(VERSION, encoder.version),
            load_score_function=partial(self._load_model, encoder, layer),
        )

    def _resolve_layer(self) -> int | None:
        """Return `layer`, or else the layer that bert-score recommends, or None if it has none."""
        if self.layer is not None:
            return self.layer
        if self.model == PAPER_MODEL:
            return PAPER_LAYER
        from bert_score.utils import model2layers

        recommended_layers: dict[str, int] = model2layers
        # bert-score lists the oldest models without the owner in their hub ids.
        name_without_owner = self.model.rpartition("/")[2]
        return recommended_layers.get(self.model, recommended_layers.get(name_without_owner))

    def _load_model(self, encoder: EncoderFiles, layer: int, device: str) -> BatchScoreFunction:
        from bert_score.utils import bert_cos_score_idf
        from transformers import AutoModel

        # bert-score's loader is not used, because it loads any path that contains "t5" as a T5 model.
        model = load_encoder(AutoModel, encoder, device, num_hidden_layers=layer)
        tokenizer = _load_tokenizer(encoder.directory)
        token_weights = defaultdict(lambda: 1.0, {tokenizer.cls_token_id: 0.0, tokenizer.sep_token_id: 0.0})

        def score_samples(samples: Sequence[Sample]) -> list[Scores]:
            pairs = [(sample["answers"][0].strip(), sample["prediction"].strip()) for sample in samples]
            # bert-score defines the score of an empty text as 0, but crashes on one with transformers 5.
            nonempty_pairs = [pair for pair in pairs if all(pair)]
            f1_by_pair = {}
            if nonempty_pairs:
                pair_scores = bert_cos_score_idf(  # [pairs, 3]: precision, recall and F1
                    model,
                    refs=[summary for summary, _ in nonempty_pairs],
                    hyps=[prediction for _, prediction in nonempty_pairs],
                    tokenizer=tokenizer,
                    idf_dict=token_weights,
                    batch_size=BATCH_SIZE,
                    device=model.device,
                )
                f1_by_pair = dict(zip(nonempty_pairs, pair_scores[:, 2].tolist(), strict=True))
            return [{self.metrics[0]: f1_by_pair.get(pair, 0.0)} for pair in pairs]

        return score_samples


def _load_tokenizer(directory: Path) -> Any:
    from transformers import AutoTokenizer, GPT2Tokenizer, RobertaTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if isinstance(tokenizer, GPT2Tokenizer | RobertaTokenizer):
        # bert-score passes add_prefix_space=True in each call to these, and transformers 5 ignores it there.
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, add_prefix_space=True)
    # DeBERTa's model_max_length is 1e30, which overflows when bert-score truncates to it.
    tokenizer.model_max_length = min(tokenizer.model_max_length, MAX_TOKENS)
    return tokenizer

"""Converts rows and variants to engine jobs, and finished jobs to samples. Imports torch."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import batched, islice
from typing import Self

from cale_bench.core.settings import RunSettings
from cale_bench.decoders.amateur import WithAmateur
from cale_bench.decoders.base import Branch, Decoder, Setup, build_branches
from cale_bench.engine.checkpoint import Checkpoint
from cale_bench.engine.cost import TokenCounter, estimate_passes_per_token
from cale_bench.engine.devices.selection import resolve_device
from cale_bench.engine.edits import Edit
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Tokens
from cale_bench.engine.loading.loader import load_model
from cale_bench.engine.loading.preloaded import PreloadedModel
from cale_bench.engine.model import Model
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.methods.base import Method, build_edit
from cale_bench.models.placeholders import PlaceholderFiles
from cale_bench.runner.component_checks import (
    check_decoder,
    check_method,
    create_real_inputs,
    is_builtin_component,
)
from cale_bench.runner.prompts import EncodedPrompt, encode_prompt
from cale_bench.runner.session import CHECK_ROW_COUNT
from cale_bench.runner.variant import BASELINE_VARIANT, GREEDY_DECODER, Variant
from cale_bench.store.schema import Sample, SampleCost
from cale_bench.tasks.base import ChoiceTask, GenerationTask, Row, Task
from cale_bench.tasks.data.rows import get_cluster
from cale_bench.utils.errors import BenchError
from cale_bench.utils.number_format import format_count
from cale_bench.utils.progress import create_progress_bar, log_status

COST_SAMPLE_ROW_COUNT = 256  # the token passes in the status line are extrapolated from this many rows

# Creates the jobs of one item on one row. It takes the prompt's tokens with and without the context.
type JobFactory[Item] = Callable[[Item, EncodedPrompt, Tokens, Tokens], list[Job]]
# The jobs of one item on one row.
type JobGroup[Item] = tuple[Row, EncodedPrompt, Item, list[Job]]


def select_row_decoder(variant: Variant, row: Row) -> Decoder:
    """Return the decoder of `variant`, or the greedy decoder if it contrasts a context and `row` has none.

    On such a row both branches are equal, so `cd` would give every token the same score.
    """
    return GREEDY_DECODER if variant.decoder.reads_no_context and not row.context else variant.decoder


def _sample_weighted_rows(rows: list[Row]) -> list[tuple[Row, int]]:
    """Split `rows` into at most `COST_SAMPLE_ROW_COUNT` buckets, and return each one's last row and size.

    If `rows` are sorted by length, the result includes the longest, so a length error precedes any work.
    """
    bucket_size = max(1, math.ceil(len(rows) / COST_SAMPLE_ROW_COUNT))
    return [(bucket[-1], len(bucket)) for bucket in batched(rows, bucket_size, strict=False)]


class InferenceRunner:
    """A loaded model with its tokenizer and its engine."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: RunSettings,
        get_amateur_runner: Callable[[str], Self] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self._get_amateur_runner = get_amateur_runner
        # The driver may have failed since the last check was cached.
        device = resolve_device(settings.device, checkpoint.max_gpu_count, use_cache=False)
        self.model, self.base_tokenizer = self._load_model(device)
        kv_bytes = max(1, int(settings.kv_gb * 2**30)) if settings.kv_gb else None
        self.engine = Engine(self.model, batch_tokens=settings.batch_tokens, kv_bytes=kv_bytes)
        self._check_task: Task | None = None  # whose rows provide the real inputs
        self._checked_methods: set[Method] = set()
        self._checked_decoders: set[tuple[Decoder, bool]] = set()  # each with `Setup.scoring`

    def _load_model(self, device: str) -> tuple[Model, Tokenizer]:
        if isinstance(self.checkpoint.files, PreloadedModel):
            return self.checkpoint.files.prepare_model(self.checkpoint)
        log_status(f"Loading {self.checkpoint.name} on {device} in {self.checkpoint.dtype}")
        return load_model(self.checkpoint, device)

    @property
    def fallbacks(self) -> dict[str, str]:
        """The CUDA fast paths that are turned off in any of the engine's models, with the reasons."""
        return {
            path.value: reason for model in self.engine.models for path, reason in model.fallbacks.items()
        }

    def get_tokenizer(self, task: Task) -> Tokenizer:
        return self.base_tokenizer.with_chat(self.checkpoint.uses_chat(task.is_completion))

    def encode_prompts(self, task: Task, row: Row, *, include_no_context: bool) -> tuple[Tokens, Tokens]:
        return encode_prompt(
            task,
            row,
            self.get_tokenizer(task),
            self.checkpoint.max_sequence_length,
            include_no_context=include_no_context,
        ).token_pair

    def generate_unmodified(
        self, task: Task, rows: Sequence[Row], title: str
    ) -> Iterator[tuple[Row, Sample]]:
        for row, _, sample in self.generate_samples(task, {row: [BASELINE_VARIANT] for row in rows}, title):
            yield row, sample

    def get_amateur_by_name(self, name: str) -> Self:
        assert self._get_amateur_runner
        return self._get_amateur_runner(name)

    def load_amateur(self, decoder: Decoder) -> InferenceRunner | None:
        """Add the amateur model of `decoder` to the engine and return its runner, or None if it has none."""
        if not isinstance(decoder, WithAmateur):
            return None
        amateur = self.get_amateur_by_name(str(decoder.amateur))
        if amateur.model not in self.engine.models:
            has_placeholder = any(
                isinstance(runner.checkpoint.files, PlaceholderFiles) for runner in (self, amateur)
            )
            if (
                not has_placeholder
                and amateur.base_tokenizer.get_base_vocabulary() != self.base_tokenizer.get_base_vocabulary()
            ):
                raise BenchError(
                    f"{decoder.amateur} and {self.checkpoint.name} have different vocabularies. "
                    "Use a decoder.amateur with the same tokenizer."
                )
            self.engine.add_model(amateur.model)
        return amateur

    def load_amateurs(self, work: Mapping[Row, Sequence[Variant]]) -> None:
        for variants in work.values():
            for variant in variants:
                self.load_amateur(variant.decoder)

    def _create_setup(self, task: Task, decoder: Decoder, edit: Edit) -> Setup:
        amateur = self.load_amateur(decoder)
        return Setup(edit, self.model.shape, isinstance(task, ChoiceTask), amateur.model if amateur else None)

    def select_check_rows(self, task: Task, rows: Iterable[Row]) -> None:
        """Take the real inputs of `check_components` from the first `rows`, unless `task` is unchanged."""
        if task == self._check_task:
            return
        self._check_task = task
        self._checked_methods.clear()
        self._checked_decoders.clear()
        check_rows = list(islice(rows, CHECK_ROW_COUNT))
        tokenizer = self.get_tokenizer(task)
        self._get_real_inputs = cache(
            partial(create_real_inputs, task, check_rows, tokenizer, self.checkpoint.max_sequence_length)
        )

    def check_components(self, task: Task, items: Iterable[object]) -> None:
        """Check each user-defined method and decoder in `items` once. Call `select_check_rows` first.

        Items that are neither a `Method` nor a `Variant` are ignored.
        """
        for item in items:
            method = item.method if isinstance(item, Variant) else item
            if not isinstance(method, Method):
                continue
            if not is_builtin_component(method) and method not in self._checked_methods:
                check_method(method, self.model, self._get_real_inputs())
                self._checked_methods.add(method)
            if isinstance(item, Variant) and not is_builtin_component(item.decoder):
                key = item.decoder, isinstance(task, ChoiceTask)
                if key not in self._checked_decoders:
                    setup = self._create_setup(task, item.decoder, build_edit(method, self.model))
                    check_decoder(item.decoder, setup, self.model, self._get_real_inputs())
                    self._checked_decoders.add(key)

    def generate_samples(
        self, task: Task, work: Mapping[Row, Sequence[Variant]], title: str
    ) -> Iterator[tuple[Row, Variant, Sample]]:
        """Yield a sample with its rule-based scores for each row and variant, in order of completion."""
        tokenizer = self.get_tokenizer(task)
        create_jobs = self._create_job_factory(task, tokenizer)
        self.load_amateurs(work)  # a model cannot be added while the engine is running
        include_no_context = any(
            variant.decoder.reads_no_context for variants in work.values() for variant in variants
        )
        for job_group in self.run_jobs(task, work, create_jobs, title, include_no_context):
            row, _, variant, _ = job_group
            sample = self._build_sample(task, tokenizer, job_group)
            yield row, variant, sample | task.score_sample(sample)

    def _create_job_factory(self, task: Task, tokenizer: Tokenizer) -> JobFactory[Variant]:
        stop_pattern = task.get_stop_pattern(tokenizer.chat) if isinstance(task, GenerationTask) else None
        stop_condition = tokenizer.create_stop_condition(stop_pattern) if stop_pattern else None

        @cache
        def get_edit(method: Method) -> Edit:
            """Streams share computation only if they have the same `Edit` object."""
            return build_edit(method, self.model)

        @cache
        def get_branches(method: Method, decoder: Decoder) -> tuple[Branch, ...]:
            return build_branches(decoder, self._create_setup(task, decoder, get_edit(method)))

        def create_jobs(
            variant: Variant, prompt: EncodedPrompt, tokens: Tokens, no_context_tokens: Tokens
        ) -> list[Job]:
            decoder = select_row_decoder(variant, prompt.row)
            name = f"row {prompt.row.id}"
            branches = get_branches(variant.method, decoder)
            streams = tuple(branch.create_stream(tokens, no_context_tokens) for branch in branches)
            amateur = self.load_amateur(decoder)
            if amateur and prompt.total_length > amateur.checkpoint.max_sequence_length:
                raise BenchError(
                    f"{name} is too long for {amateur.checkpoint.name}. Use another decoder.amateur."
                )
            if prompt.continuations:  # equal choices are scored once, so that they tie exactly
                return [
                    Job(streams, decoder.continuation_scores, continuation=continuation, name=name)
                    for continuation in dict.fromkeys(token_ids for _, token_ids in prompt.continuations)
                ]
            job = Job(
                streams,
                decoder.generation_scores,
                max_new_tokens=prompt.max_new_tokens,
                eos=tokenizer.eos_ids,
                stop_when=stop_condition,
                name=name,
            )
            return [job]

        return create_jobs

    def _build_sample(self, task: Task, tokenizer: Tokenizer, job_group: JobGroup[Variant]) -> Sample:
        """Return the sample of a finished `job_group`, without its prediction and its scores."""
        row, prompt, variant, jobs = job_group
        sample: Sample = {
            "id": row.id,
            "prompt": tokenizer.render_prompt(task.build_conversation(prompt.row)),
        }
        if select_row_decoder(variant, row).reads_no_context:
            sample["prompt_no_context"] = tokenizer.render_prompt(task.build_conversation_no_context(row))
        if row.choices:
            log_probabilities = {job.continuation: sum(job.scores) for job in jobs}
            sample["choices"] = list(row.choices)
            sample["continuations"] = [text for text, _ in prompt.continuations]
            sample["logprobs"] = [log_probabilities[token_ids] for _, token_ids in prompt.continuations]
        else:
            job = jobs[0]
            if variant == BASELINE_VARIANT:
                self._reject_reasoning_tag(tokenizer, job.tokens)
            assert job.stop is not None
            sample["tokens"] = job.tokens
            sample["output"] = tokenizer.decode(job.tokens)
            sample["stop"] = job.stop
        sample["answers"] = list(row.answers)
        sample["truncated"] = prompt.is_truncated
        sample["group"] = get_cluster(row)
        sample["cost"] = self._compute_cost(jobs)
        if row.reference:
            sample["reference"] = row.reference
        return sample

    def _reject_reasoning_tag(self, tokenizer: Tokenizer, output_tokens: list[int]) -> None:
        if tag := tokenizer.find_reasoning_tag(output_tokens):
            raise BenchError(
                f"{self.checkpoint.name} starts its output with {tag}, which its template does not add. "
                f"Add {tag} to the generation prompt in chat_template.jinja, so that it is closed."
            )

    def _compute_cost(self, jobs: list[Job]) -> SampleCost:
        """Return the cost of the finished `jobs` as if they had shared no computation with other jobs."""
        passes_per_token = estimate_passes_per_token(jobs[0], self.model)
        unused_token_count = sum(job.max_new_tokens - len(job.tokens) - (job.stop == "eos") for job in jobs)
        passes = TokenCounter.count_token_passes(jobs, self.model) - unused_token_count * passes_per_token
        return {"passes_per_token": round(passes_per_token, 3), "token_passes": round(passes, 1)}

    def run_jobs[Item: Hashable](
        self,
        task: Task,
        work: Mapping[Row, Sequence[Item]],
        make_jobs: JobFactory[Item],
        title: str,
        include_no_context: bool,
    ) -> Iterator[JobGroup[Item]]:
        """Run the jobs of each item of each row, and yield an item's jobs when the last of them finishes.

        `title` starts the status line. The prompt without context is empty unless `include_no_context`.
        """
        if work:
            self.select_check_rows(task, work)
        self.check_components(task, {id(item): item for items in work.values() for item in items}.values())
        tokenizer = self.get_tokenizer(task)
        max_length = self.checkpoint.max_sequence_length
        prompts = {
            row: encode_prompt(task, row, tokenizer, max_length, include_no_context=include_no_context)
            for row in work
        }
        unfinished_jobs: dict[Job, JobGroup[Item]] = {}

        def create_row_jobs(row: Row) -> dict[Job, JobGroup[Item]]:
            prompt = prompts[row]
            token_pair = prompt.token_pair
            jobs_by_item = {item: make_jobs(item, prompt, *token_pair) for item in work[row]}
            return {job: (row, prompt, item, jobs) for item, jobs in jobs_by_item.items() for job in jobs}

        def iterate_row_jobs() -> Iterator[list[Job]]:
            """Sorting by tokens makes rows with a common prefix adjacent."""
            for row in sorted(work, key=lambda row: prompts[row].tokens.tobytes()):
                row_jobs = create_row_jobs(row)
                unfinished_jobs.update(row_jobs)
                yield list(row_jobs)

        output_count = sum(map(len, work.values()))
        sampled_rows = _sample_weighted_rows(sorted(work, key=lambda row: prompts[row].total_length))
        passes = sum(
            weight * TokenCounter.count_token_passes(create_row_jobs(row), self.model)
            for row, weight in sampled_rows
        )
        qualifier = "at most" if len(sampled_rows) == len(work) else "up to about"
        log_status(
            f"{title}: {format_count(output_count, 'output')} for {format_count(len(work), 'row')}, "
            f"{qualifier} {format_count(round(passes), 'token pass', 'token passes')}"
        )
        with create_progress_bar(output_count) as progress_bar:
            for job in self.engine.run(iterate_row_jobs()):
                job_group = unfinished_jobs.pop(job)
                if unfinished_jobs.keys().isdisjoint(job_group[-1]):
                    progress_bar.update()
                    yield job_group

"""The entry point of `cale-bench`: runs a command, and converts errors to a message and an exit status."""

import errno
import os
import sys
import traceback
from contextlib import redirect_stderr

from cale_bench.cli.arguments import Arguments, parse_arguments
from cale_bench.cli.commands.dispatch import COMMAND_HANDLERS, handle_run
from cale_bench.cli.interrupts import reraise_swallowed_interrupts
from cale_bench.config import plugins
from cale_bench.config.keys import list_output_directories
from cale_bench.utils.errors import BenchError, is_out_of_memory, make_unknown_name_error
from cale_bench.utils.redaction import RedactedStream
from cale_bench.utils.warn_once import reset_warnings
from cale_bench.versioning.setting_files import exclude_outputs
from cale_bench.versioning.snapshot import ignore_state_changes

HELP_TEXT = """\
Does an inference-time method make a language model follow its context?

usage:
  cale-bench model=NAME dataset=NAME [method=NAME] [decoder=NAME] [SETTING=VALUE ...]
  cale-bench table=NAME [published=true] [SETTING=VALUE ...]    a paper's table, or your own YAML file
  cale-bench figure=NAME [SETTING=VALUE ...]
  cale-bench ask model=NAME method=NAME context="..." question="..." [answer="..."]
  cale-bench report [DIRECTORY ...] [format=md|csv|latex|html] [against=METHOD+DECODER] [table=NAME]
  cale-bench score [DIRECTORY ...]     score stored outputs again
  cale-bench download SETTING=VALUE    fetch all that a run, table or figure needs, for use with no network
  cale-bench +experiment=NAME          the settings of a YAML file; each run writes one to OUT/experiments
  cale-bench list

examples:
  cale-bench model=gpt2 dataset=demo method=cale_a
  cale-bench model=smollm2-360m dataset=squad method=cale_a,dco decoder=greedy,cad limit=200
  cale-bench model=smollm2-360m-instruct dataset=nq_open_oracle,truthfulqa method=dco limit=200
  cale-bench table=cale1 model=gpt2 limit=200 dry_run=true
  cale-bench model=./my-checkpoint dataset=./my-questions.csv method=cale_a method.layer=21
  cale-bench model=gpt2 dataset=counterfact method=cale_a method.alpha=tune:2,3,5 against=none+cad

Commas, range(), choice() and glob() make a grid. tune:a,b,c or tune:range(a,b) searches a method's or
decoder's number on validation rows. ${KEY} is another setting's value in the same cell, and ~KEY removes one.
Results are stored, so the same command resumes, or prints them again.

settings:
  model=            a name from `list`, a hub id or a directory; model.dtype and model.chat are auto
  dataset=          a name from `list`, or a CSV, TSV, XLSX, JSON, JSONL or Parquet file
  dataset.subset=   total, known or unknown
  dataset.length=   gold (as many tokens as the answer has) or free; auto is free under a chat template
  dataset.shots=    the number of demonstrations; they are never test rows
  dataset.context=  own, irrelevant (another row's passage) or none
  dataset.template= your file's prompt, with {context} and {question}
  dataset.prompt=   default, trust_context or opinion
  dataset.setting=  MuSiQue's: direct_open_book, direct_closed_book, cot_open_book or cot_closed_book
  method.layer=     a 0-based block, supervised (default), unsupervised, paper_sup or paper_unsup
  decoder.amateur=  the smaller model of cd_amateur and decore_entropy_lite
  method.KEY=, decoder.KEY=   apply to each listed method or decoder that has KEY
  limit=, seed=     a seeded sample of the test rows
  validation=       rows to fit on: 500, or limit if that is smaller; split=validation evaluates on them
  limit.DATASET=    in a table, the size for one dataset; also validation.DATASET=
  fit.dataset=      fit on another dataset; fit.metric= names the metric that a search chooses by
  against=          the cell that differences are taken from (none+greedy)
  dry_run=true      list the remaining work and estimate its time, loading no weights
  out=              where runs are stored (results/runs); tables and figures go under results= (results)
  label=            names a table's or figure's files, instead of its settings
  data_dir=         read datasets from this directory, not from upstream (or set CALE_BENCH_DATA)
  device=           auto, cpu, cuda or cuda:N; batch_tokens= and kv_gb= bound the memory
  workers=          processes that share the rows, one for each GPU; all uses every GPU
  model.gpus=       the maximum number of GPUs for one copy of a large model
  cluster=slurm     submit the work as array jobs and wait; cluster.partition=, cluster.shares=, ...

options:
  --cfg job [--resolve]    print every setting of every cell, and run nothing
  -cd, --config-dir DIR    also look for YAML files in DIR/model, DIR/method, DIR/experiment and so on
  -cp, --config-path DIR   the same, and DIR/config.yaml is the primary config
  -cn, --config-name NAME  the primary config: a name in one of those directories, or a YAML file
  --version, --help
"""
RESUME_HINT = "Finished rows are kept, and the same command continues."


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return its exit status."""
    # These libraries would log each retry and failure, which cale-bench reports in a single line.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    with redirect_stderr(RedactedStream(sys.stderr)), reraise_swallowed_interrupts():
        try:
            return _run_command(sys.argv[1:] if argv is None else argv)
        except Exception:  # a bug; the interpreter's default traceback would not be redacted
            traceback.print_exc()
            return 1


def _run_command(argv: list[str]) -> int:
    try:
        arguments = parse_arguments(argv)
        plugins.unload_modules(arguments.search_path.config_dir)  # a process may call main more than once
        reset_warnings()
        exclude_outputs(*list_output_directories(arguments.overrides))
        with ignore_state_changes():
            _dispatch_command(arguments)
        sys.stdout.flush()
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        _drop_unwritable_output()
        return 141  # as for SIGPIPE: the work may be unfinished
    except OSError as error:
        _drop_unwritable_output()
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "Free some space" if is_disk_full else "Check that path"
        print(f"error: {error}. {hint}. {RESUME_HINT}", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print(
            "error: out of memory. Lower kv_gb= or batch_tokens=, or use a device= that holds the model.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print(f"Interrupted. {RESUME_HINT}", file=sys.stderr)
        return 130
    return 0


def _drop_unwritable_output() -> None:
    """Redirect stdout to the null device if it cannot be flushed, so that the flush at exit succeeds."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch_command(arguments: Arguments) -> None:
    if arguments.show_help:
        print(HELP_TEXT, end="")
    elif arguments.show_version:
        from importlib.metadata import version

        print(version("cale-bench"))
    elif not arguments.positionals:
        handle_run(arguments)
    elif arguments.positionals[0] in COMMAND_HANDLERS:
        COMMAND_HANDLERS[arguments.positionals[0]](arguments)
    else:
        error = make_unknown_name_error("command", arguments.positionals[0], COMMAND_HANDLERS)
        raise BenchError(f"{error} Settings are written key=value.")

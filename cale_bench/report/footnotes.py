"""The footnotes of a paper table, which describe its runs."""

from collections import defaultdict

from cale_bench.report.comparison import get_cell_name
from cale_bench.report.labels import TIE_NOTE, beats_baseline, is_tied
from cale_bench.store.run import Run
from cale_bench.store.table_manifest import TablePosition


def get_run_footnotes(run: Run) -> list[str]:
    """Return the notes of `run`, its trial count, and whether its search tied or found no improvement.

    The other details of a search are in the HTML report.
    """
    fit = run.record.fit
    footnotes = list(run.record.notes)
    searches = [fold.search for fold in fit.folds or [fit] if fold.search]
    if not searches:
        return footnotes
    first_search = searches[0]
    name = run.record.method if first_search.decoder is None else get_cell_name(run)
    if first_search.trials > 1:
        footnotes.append(f"{run.record.method}: the best of {first_search.trials} trials on validation rows.")
    if tied_count := sum(map(is_tied, searches)):
        fold_suffix = f" ({tied_count} of {len(searches)} folds)" if len(searches) > 1 else ""
        footnotes.append(f"{name}{fold_suffix}: {TIE_NOTE}")
    if not any(map(beats_baseline, searches)):
        selection_suffix = "" if first_search.kl is None else " with the layer chosen by KL"
        footnotes.append(f"{name}{selection_suffix} did not beat the unmodified model on validation rows.")
    return footnotes


def merge_footnotes(footnotes_by_position: dict[TablePosition, list[str]]) -> list[str]:
    """Deduplicate the footnotes, and prefix each with the models and columns that it applies to.

    The prefix omits the models if it applies to all of them, and likewise the columns.
    """
    model_count = len({position.model for position in footnotes_by_position})
    column_count = len(set(map(_get_column_label, footnotes_by_position)))
    # By footnote and model, an ordered set of column labels
    scopes: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for position, footnotes in footnotes_by_position.items():
        for footnote in footnotes:
            scopes[footnote][position.model][_get_column_label(position)] = None
    merged_footnotes = []
    for footnote, columns_by_model in scopes.items():
        models_by_columns = defaultdict(list)
        for model, model_columns in columns_by_model.items():
            models_by_columns[tuple(model_columns)].append(model)
        for columns, models in models_by_columns.items():
            labels = []
            if len(models) < model_count:
                labels += models
            if len(columns) < column_count:
                labels += columns
            merged_footnotes.append(f"({', '.join(labels)}) {footnote}" if labels else footnote)
    return merged_footnotes


def _get_column_label(position: TablePosition) -> str:
    return position.group or position.column

# A CSV, TSV, XLSX, JSON, JSONL or Parquet file: pass its path instead of this name
defaults: [_question, _self_]
_target_: cale_bench.tasks.user.file_task.UserFile
length: free
columns: {}  # the file's column names for question, answer or answers, context and id
template: null             # the prompt, with {context} and {question}; null: squad's template
template_no_context: null  # with {question}; null: the template with an empty context
system: null               # a system message
normalization: unicode     # squad: the papers' scorers, which ignore signs, symbols and word boundaries
group_by: auto             # or question: rows with the same question are one group in the statistics, even if it is generic

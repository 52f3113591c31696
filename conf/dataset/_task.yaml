# Shared settings of all datasets
subset: total    # or known, unknown: by whether the model answers without the context
shots: null      # number of few-shot examples; null: the protocol's default
prompt: default  # or trust_context, opinion
context: own     # or irrelevant: another row's passage; or none

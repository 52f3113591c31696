# Any hub id or directory: pass it instead of this name
_target_: cale_bench.models.settings.ModelSettings
revision: main
dtype: auto  # bfloat16 on a GPU or on a CPU that supports it, else float32
chat: auto   # use the chat template if the model is tuned for one, except for sentence completions
amateur: null  # the default amateur model of cd_amateur and decore_entropy_lite
gpus: 1      # maximum number of GPUs for one copy of the model

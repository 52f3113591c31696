# meta-llama/Meta-Llama-3-70B-Instruct (DCO paper, gated, 141 GB)
defaults: [any, _self_]
path: meta-llama/Meta-Llama-3-70B-Instruct
amateur: llama3-8b-instruct
gpus: 4

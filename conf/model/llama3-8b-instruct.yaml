# meta-llama/Meta-Llama-3-8B-Instruct (DCO paper, gated)
defaults: [any, _self_]
path: meta-llama/Meta-Llama-3-8B-Instruct

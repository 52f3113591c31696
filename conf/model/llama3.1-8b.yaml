# meta-llama/Llama-3.1-8B (CaLE paper, gated)
defaults: [any, _self_]
path: meta-llama/Llama-3.1-8B
chat: false

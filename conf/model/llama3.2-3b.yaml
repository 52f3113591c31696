# meta-llama/Llama-3.2-3B (CaLE paper, gated)
defaults: [any, _self_]
path: meta-llama/Llama-3.2-3B
chat: false

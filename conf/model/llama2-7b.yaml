# meta-llama/Llama-2-7b-hf (CaLE paper, gated)
defaults: [any, _self_]
path: meta-llama/Llama-2-7b-hf
chat: false

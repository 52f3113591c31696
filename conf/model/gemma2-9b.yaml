# google/gemma-2-9b (CaLE paper, gated)
defaults: [any, _self_]
path: google/gemma-2-9b
chat: false

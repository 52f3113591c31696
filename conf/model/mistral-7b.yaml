# mistralai/Mistral-7B-v0.1 (CaLE paper, which names no version)
defaults: [any, _self_]
path: mistralai/Mistral-7B-v0.1
chat: false

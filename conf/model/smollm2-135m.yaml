# HuggingFaceTB/SmolLM2-135M
defaults: [any, _self_]
path: HuggingFaceTB/SmolLM2-135M
chat: false

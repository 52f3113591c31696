# HuggingFaceTB/SmolLM2-135M-Instruct
defaults: [any, _self_]
path: HuggingFaceTB/SmolLM2-135M-Instruct

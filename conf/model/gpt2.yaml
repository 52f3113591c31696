# openai-community/gpt2
defaults: [any, _self_]
path: openai-community/gpt2
chat: false

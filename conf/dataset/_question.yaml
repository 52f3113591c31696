# Shared settings of the datasets under CaLE's protocol
defaults: [_task, _self_]
length: auto            # gold: as many tokens as the answer has; or free. auto is free under a chat template
max_new_tokens: 32      # applies if length is free
gold_tokens: in_prompt  # or bare: count the answer's tokens with no prompt before it
skip_leading_newlines: true
subset_metric: null     # the metric that classifies a row as known; null: the main metric

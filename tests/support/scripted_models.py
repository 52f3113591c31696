"""Checkpoints that generate a fixed text after a given token."""

from itertools import pairwise

import torch
from transformers import AutoTokenizer

from tests.support.builders import create_tiny_hf_model


def save_scripted_model(directory, tokenizer_directory, script, chat_template=None):
    """Save a bigram model that predicts each text of `script` from the previous one, and then EOS.

    Each text becomes one token. Return `directory`.
    """
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, chat_template=chat_template)
    tokenizer.add_tokens([text for text in script if len(tokenizer.tokenize(text)) > 1])
    token_ids = [tokenizer.encode(text, add_special_tokens=False)[0] for text in script]
    hf_model = create_tiny_hf_model("llama3", vocab_size=len(tokenizer), max_position_embeddings=2048)
    # Zeroed output projections make every block the identity, so the logits depend only on the last token.
    for name, weight in hf_model.named_parameters():
        if any(module_name in name for module_name in ("o_proj", "down_proj", "lm_head")):
            weight.zero_()
    hf_model.model.norm.weight.fill_(1)
    embeddings = torch.nn.functional.normalize(hf_model.model.embed_tokens.weight, dim=-1)
    for token_id, next_token_id in pairwise([*token_ids, tokenizer.eos_token_id]):
        hf_model.lm_head.weight[next_token_id] = 3 * embeddings[token_id]
    hf_model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory

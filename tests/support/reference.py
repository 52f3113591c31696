"""The slow reference implementation: one row, no KV cache, no sharing, and each equation as printed.

It runs the unmodified transformers model with torch hooks, and shares no code with the package. It reads only
the class names and the settings of methods and decoders.
"""

from contextlib import ExitStack, contextmanager
from functools import cache

import torch


def compute_kl(log_a, log_b):
    return (log_a.double().exp() * (log_a.double() - log_b.double())).sum()


def compute_mixture(log_p, log_q):
    return ((log_p.double().exp() + log_q.double().exp()) / 2).log()


def compute_jsd(log_p, log_q):
    log_m = compute_mixture(log_p, log_q)
    return (compute_kl(log_p, log_m) + compute_kl(log_q, log_m)) / 2


def replace_from_position(start, edited, original):
    """Return `original` before position `start`, and then `edited`. Both are [1, positions, width]."""
    return torch.cat([original[:, :start], edited[:, start:]], 1)


def find_submodule(module, *paths):
    """Return the submodule at the first of `paths` that exists. Architectures use different names."""
    submodules = dict(module.named_modules())
    return next(submodules[path] for path in paths if path in submodules)


class ReferenceModel:
    """Wraps a transformers model with eager attention. `amateur` is another `ReferenceModel`."""

    def __init__(self, hf_model, amateur=None):
        assert hf_model.config._attn_implementation == "eager"
        self.hf_model = hf_model
        self.amateur = amateur
        self.model_type = hf_model.config.model_type
        self.is_gpt2 = self.model_type == "gpt2"
        self.blocks = find_submodule(hf_model.base_model, "layers", "h")
        self.final_norm = find_submodule(hf_model.base_model, "norm", "ln_f", "final_layer_norm")
        self.head_count = hf_model.config.num_attention_heads
        self.head_dim = (
            getattr(hf_model.config, "head_dim", None) or hf_model.config.hidden_size // self.head_count
        )
        self.forward = cache(self._forward)

    def get_output_projection(self, block):
        return find_submodule(block, "self_attn.o_proj", "attn.c_proj", "attention.dense")

    def get_down_projection(self, block):
        return find_submodule(block.mlp, "down_proj", "c_proj", "dense_4h_to_h")

    def get_head_slice(self, head):
        return slice(head * self.head_dim, (head + 1) * self.head_dim)

    @torch.no_grad()
    def _forward(self, tokens, method, prompt_length, mask=None, suffix=()):
        """Return the log-probabilities of the token after `tokens`, and the hidden states of `tokens`.

        The hidden states are the embedding and then each block's output, each [positions, width]. `mask`
        has the arguments of `_attach_head_mask`. The tokens of `suffix` are appended to the same pass.
        """
        hidden_states = []

        def record_input(module, inputs):
            hidden_states.append(inputs[0][0])

        def record_output(module, inputs, output):
            hidden_states.append(output[0])

        with ExitStack() as hooks:
            # The mask is attached first, so that ITI still shifts a head whose output is masked.
            if mask:
                for handle in self._attach_head_mask(*mask):
                    hooks.enter_context(handle)
            for handle in self._attach_method(method, prompt_length):
                hooks.enter_context(handle)
            hooks.enter_context(self.blocks[0].register_forward_pre_hook(record_input))
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(record_output))
            input_ids = torch.tensor([tokens + suffix])
            logits = self.hf_model(input_ids, use_cache=False, logits_to_keep=1 + len(suffix)).logits
        return logits[0, 0].float().log_softmax(-1), [hidden[: len(tokens)] for hidden in hidden_states]

    def compute_log_probs(self, *forward_arguments):
        return self.forward(*forward_arguments)[0]

    @torch.no_grad()
    def unembed_without_norm(self, hidden):
        return self.hf_model.get_output_embeddings()(hidden)

    def _attach_head_mask(self, heads, site, start):
        """Yield the hooks that zero the "query" or the "output" of `heads`, from position `start` onward."""
        for block_index, head in heads:
            # GPT-NeoX's fused projection interleaves each head's query, key and value.
            is_interleaved = site != "output" and self.model_type == "gpt_neox"
            columns = self.get_head_slice(3 * head if is_interleaved else head)

            def zero_input(module, inputs, columns=columns):
                inputs[0][:, start:, columns] = 0

            def zero_output(module, inputs, output, columns=columns):
                output[:, start:, columns] = 0

            block = self.blocks[block_index]
            if site == "output":
                yield self.get_output_projection(block).register_forward_pre_hook(zero_input)
            else:
                yield self._get_query_module(block).register_forward_hook(zero_output)

    def _get_query_module(self, block):
        """Return the module whose output has the queries. In a fused projection they come first."""
        if (
            self.model_type == "olmo2"
        ):  # its norm spans all heads, so a zero before it would change the others
            return block.self_attn.q_norm
        return find_submodule(
            block, "self_attn.q_proj", "self_attn.qkv_proj", "attn.c_attn", "attention.query_key_value"
        )

    @contextmanager
    def _scale_neuron_weights(self, block_index, neuron, factor):
        """Apply IRCAN as its authors do, by scaling a column of the down-projection."""
        weight = self.get_down_projection(self.blocks[block_index]).weight
        column = weight[neuron] if self.is_gpt2 else weight[:, neuron]
        original_column = column.clone()
        column *= factor
        yield
        column.copy_(original_column)

    def _get_update_module(self, block, site):
        """Return the module whose output `block` adds to the residual stream at "attention" or "mlp"."""
        if self.model_type in ("gemma2", "gemma3_text", "olmo2"):
            return block.post_attention_layernorm if site == "attention" else block.post_feedforward_layernorm
        return self.get_output_projection(block) if site == "attention" else block.mlp

    def _attach_method(self, method, prompt_length):
        """Yield the context managers that apply `method`, which may be None."""
        class_name = type(method).__name__
        start = prompt_length - 1 if getattr(method, "positions", "all") == "last" else 0
        state = {}

        def save_output(module, inputs, output):
            state["h_l"] = output

        def edit_output(module, transform):
            return module.register_forward_hook(
                lambda _, inputs, output: replace_from_position(start, transform(output), output)
            )

        if class_name == "Amplify":
            block = self.blocks[method.layer]
            module = block if method.site == "block" else self._get_update_module(block, method.site)
            yield edit_output(module, lambda hidden: method.alpha * hidden)
        elif class_name == "Residual":
            yield self.blocks[method.layer].register_forward_hook(save_output)
            for block in self.blocks[method.layer + 1 : method.layer + 1 + method.span]:
                yield edit_output(block, lambda hidden: hidden + state["h_l"])
        elif class_name == "EarlyExit":
            yield self.blocks[method.layer].register_forward_hook(save_output)
            yield self.final_norm.register_forward_pre_hook(lambda module, inputs: state["h_l"])
        elif class_name == "DCO":
            for block in self.blocks[method.start : method.end]:
                yield from self._attach_dco(method, block)
        elif class_name == "IRCAN":
            for block_index, neuron in method.chosen:
                yield self._scale_neuron_weights(block_index, neuron, method.boost)
        elif class_name == "ITI":
            yield from self._attach_iti(method, start)
        else:
            assert method is None or class_name == "Method"

    def _attach_iti(self, method, start):
        for (block_index, head), vector in method.shifts:
            shift = torch.zeros(self.head_count * self.head_dim)
            shift[self.get_head_slice(head)] = method.strength * torch.tensor(vector)

            def add_shift(module, inputs, shift=shift):
                return replace_from_position(start, inputs[0] + shift, inputs[0])

            yield self.get_output_projection(self.blocks[block_index]).register_forward_pre_hook(add_shift)

    def _attach_dco(self, method, block):
        norm = block.ln_1 if self.is_gpt2 else block.input_layernorm
        projection = self.get_output_projection(block)
        weight = projection.weight.T if self.is_gpt2 else projection.weight
        state = {}

        def save_anchor(module, inputs, output):
            if method.anchor == "gain":
                state["anchor"] = output[0]
            elif isinstance(norm, torch.nn.LayerNorm):
                state["anchor"] = torch.layer_norm(inputs[0], inputs[0].shape[-1:])[0]
            else:
                state["anchor"] = inputs[0][0]

        def replace_output(module, inputs, output):
            c = state["anchor"] / state["anchor"].norm(dim=-1, keepdim=True).clamp(min=1e-12)
            head_results = inputs[0][0].chunk(self.head_count, -1)
            head_weights = weight.chunk(self.head_count, -1)
            # [heads, positions, width]
            o = torch.stack([a_i @ w_i.T for a_i, w_i in zip(head_results, head_weights, strict=True)])
            aligned = (o * c).sum(-1, keepdim=True) * c
            rho = (o - aligned).norm(dim=-1) / (o.norm(dim=-1) + 1e-6)
            z = (rho - rho.mean(0)) / (rho.std(0, unbiased=method.std == "sample") + 1e-6)
            if method.constant is None:
                gate = torch.sigmoid(-method.beta * (z - method.tau))[..., None]
            else:
                gate = method.constant
            result = (aligned + gate * (o - aligned)).sum(0)
            return (result if projection.bias is None else result + projection.bias)[None]

        yield norm.register_forward_hook(save_anchor)
        yield projection.register_forward_hook(replace_output)

    def compute_token_scores(self, prompt, no_context, new_tokens, method, decoder, continuation=None):
        """Return the [vocabulary] scores of the token after `new_tokens`.

        `continuation` is the sequence that is being scored, or None in generation.
        """
        class_name = type(decoder).__name__
        is_scoring = continuation is not None
        entropy_covers_continuation = (
            class_name == "ActivationDecoding" and is_scoring and decoder.choices == "authors"
        )
        # A continuation is scored in one pass. Only under LongRoPE does its length affect earlier tokens.
        suffix = ()
        if is_scoring and self.model_type == "phi3":
            suffix = continuation[len(new_tokens) : None if entropy_covers_continuation else -1]

        def compute_log_q(model, q_prompt, q_method, mask=None):
            return model.compute_log_probs(q_prompt + new_tokens, q_method, len(q_prompt), mask, suffix)

        log_p, hidden_states = self.forward(prompt + new_tokens, method, len(prompt), None, suffix)
        if class_name == "Decoder":
            return log_p
        if class_name == "DoLa":
            scores = log_p - self._select_premature_log_probs(log_p, hidden_states, decoder, is_scoring)
        elif class_name == "ActivationDecoding":
            if entropy_covers_continuation:
                _, hidden_states = self.forward(prompt + continuation, method, len(prompt))
                hidden = hidden_states[decoder.layer + 1]
            else:
                hidden = hidden_states[decoder.layer + 1][: len(prompt)]
            z = self.unembed_without_norm(hidden).double()
            scores = log_p + decoder.weight * (z.softmax(0) * z.log_softmax(0)).sum(0)
        elif class_name == "AmateurCD":
            scores = log_p - decoder.weight * compute_log_q(self.amateur, prompt, None)
        elif class_name in ("Static", "Entropy", "EntropyLite"):
            mask = decoder.masked, decoder.mask, 0 if is_scoring else len(prompt) - 1
            if class_name == "EntropyLite":
                log_q = compute_log_q(self.amateur, prompt, None, mask)
            else:
                log_q = compute_log_q(self, prompt, method, mask)
            a = decoder.weight if class_name == "Static" else -(log_p.exp() * log_p).sum()
            scores = (1 + a) * log_p - a * log_q
        else:
            log_q = compute_log_q(self, no_context, method if decoder.edit_contrast else None)
            scores = self._compute_contrast_scores(log_p, log_q, decoder)
        if is_scoring:
            return scores
        p = log_p.double().exp()
        return torch.where(p >= getattr(decoder, "plausibility", 0) * p.max(), scores, -torch.inf)

    def _select_premature_log_probs(self, log_p, hidden_states, decoder, is_scoring):
        """Return DoLa's ln q: the distribution of the candidate layer that is furthest from p."""
        depth = len(self.blocks)
        assert depth <= 40
        if decoder.half == "high":
            layers = range(depth // 2, depth, 2)
        else:
            first_layer = 2 if self.hf_model.config.tie_word_embeddings and not is_scoring else 0
            layers = range(first_layer, depth // 2, 2) or [first_layer]

        def compute_divergence(log_q):
            if decoder.divergence == "jsd":
                return compute_jsd(log_p, log_q)
            log_m = compute_mixture(log_p, log_q)
            return (compute_kl(log_m, log_p) + compute_kl(log_m, log_q)) / 2

        candidates = [self.unembed_without_norm(hidden_states[layer][-1]).log_softmax(-1) for layer in layers]
        return max(candidates, key=compute_divergence)

    def _compute_contrast_scores(self, log_p, log_q, decoder):
        class_name = type(decoder).__name__
        g = log_p - log_q
        if class_name == "CD":
            return g
        if class_name in ("CAD", "AdaCAD"):
            a = decoder.weight if class_name == "CAD" else max(compute_jsd(log_p, log_q), decoder.floor)
            return (1 + a) * log_p - a * log_q
        assert class_name == "COIECD"
        # The unsimplified entropy constraint. The package uses a form in which the entropy has cancelled.
        entropy = -(log_q.double().exp() * log_q).sum()
        d = torch.softmax(-log_p.double() - entropy, -1)
        is_too_low = d < decoder.ratio * d.min()
        is_too_high = d > d.max() / decoder.ratio
        is_inside = ~is_too_high if is_too_low.sum() == 1 else ~is_too_high & ~is_too_low
        return torch.where(is_inside, log_q, log_p) + decoder.weight * g

    def generate_tokens(self, prompt, no_context, method, decoder, steps, eos=()):
        """Return up to `steps` tokens, stopping before any token in `eos`."""
        new_tokens = ()
        while len(new_tokens) < steps:
            token = int(self.compute_token_scores(prompt, no_context, new_tokens, method, decoder).argmax())
            if token in eos:
                break
            new_tokens += (token,)
        return list(new_tokens)

    def score_continuation(self, prompt, no_context, method, decoder, continuation):
        """Return the sum of the scores of the tokens of `continuation`."""
        total = 0.0
        for index, token in enumerate(continuation):
            scores = self.compute_token_scores(
                prompt, no_context, continuation[:index], method, decoder, continuation
            )
            if getattr(decoder, "choices", None) != "authors":
                scores = scores.log_softmax(-1)
            total += float(scores[token])
        return total

    def compute_answer_probability(self, tokens, answer_token, block_index=None, neurons=None):
        """Return P(`answer_token`) after `tokens`, and each block's neuron activations at the last token.

        If `block_index` is given, `neurons` replaces that block's activations at the last token.
        """
        activations = []

        def record_and_replace_neurons(module, inputs):
            activations.append(inputs[0][0, -1].detach())
            if len(activations) - 1 == block_index:
                return torch.cat([inputs[0][:, :-1], neurons[None, None]], 1)
            return None

        with ExitStack() as hooks:
            for block in self.blocks:
                projection = self.get_down_projection(block)
                hooks.enter_context(projection.register_forward_pre_hook(record_and_replace_neurons))
            logits = self.hf_model(torch.tensor([tokens]), use_cache=False).logits
        return logits[0, -1].softmax(-1)[answer_token], activations

    def compute_attribution(self, prompt, no_context, answer_token, steps):
        """Return IRCAN's attribution, with a full forward and backward pass for each block and step."""
        _, without_context = self.compute_answer_probability(no_context, answer_token)
        _, with_context = self.compute_answer_probability(prompt, answer_token)
        attribution = torch.zeros(len(self.blocks), len(with_context[0]))
        for block_index, (u, w) in enumerate(zip(without_context, with_context, strict=True)):
            for k in range(1, steps + 1):
                x = (u + k / steps * (w - u)).requires_grad_()
                probability, _ = self.compute_answer_probability(prompt, answer_token, block_index, x)
                (gradient,) = torch.autograd.grad(probability, x)
                attribution[block_index] += (w - u) / steps * gradient
        return attribution

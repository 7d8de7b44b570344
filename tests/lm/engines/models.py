"""Tiny checkpoints with known habits, and what plain `transformers` says about their tokens."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

TOKENIZER_EOS, CONFIG_EOS = 2, 40


def save_llama(template, folder, seed, favourite=None):
    """A Llama that never stops, or that always says `favourite`.

    Only its tokenizer knows one stop token, and only its generation config the other.
    """
    config = AutoConfig.from_pretrained(template, eos_token_id=None, initializer_range=0.1)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # One feature is constant, so that the head's weights on it act as a bias.
    model.model.embed_tokens.weight[:, 0] = 1
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    model.lm_head.weight[[TOKENIZER_EOS, CONFIG_EOS], 0] = -200
    if favourite is not None:
        model.lm_head.weight[favourite, 0] = 200
    model.generation_config = GenerationConfig(
        eos_token_id=[CONFIG_EOS], do_sample=True, top_k=2, temperature=0.1, repetition_penalty=2.0
    )
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(template).save_pretrained(folder)
    return folder


def save_reciter(template, folder, text, certainty):
    """A Llama whose likeliest token is the one after the last in `text`, round and round."""
    tokenizer = AutoTokenizer.from_pretrained(template)
    tokens = tokenizer.encode(text)
    assert len(set(tokens)) == len(tokens)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(template))
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:] = layer.mlp.down_proj.weight[:] = 0
    directions = torch.nn.functional.normalize(model.model.embed_tokens.weight[tokens])
    model.lm_head.weight[:] = 0
    model.lm_head.weight[[*tokens[1:], tokens[0]]] = certainty * directions
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def reference_distributions(folder, sample, temperature=1.0):
    """Log-probabilities at each response position, from one pass with no cache or padding."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([sample.tokens]), use_cache=False).logits[0]
    return (logits[-sample.response_length - 1 : -1] / temperature).log_softmax(-1)


def reference_logprobs(folder, sample, temperature=1.0):
    distributions = reference_distributions(folder, sample, temperature)
    return distributions.gather(1, torch.tensor(sample.response_tokens)[:, None])[:, 0].tolist()


def assert_sampled_from(folders, sample, temperature=1.0):
    """Each token has the log-probability that the folder of its version gives it."""
    by_version = {
        version: reference_logprobs(folders[version], sample, temperature)
        for version in set(sample.versions)
    }
    expected = [by_version[version][at] for at, version in enumerate(sample.versions)]
    torch.testing.assert_close(sample.logprobs, expected, atol=2e-4, rtol=0)


def assert_sampled_from_nucleus(folders, sample, sampling):
    """Each kept set is the nucleus under its version, and normalises its log-probability."""
    by_version = {
        version: reference_distributions(folders[version], sample, sampling.temperature).exp()
        for version in set(sample.versions) - {-1}
    }
    for at, (token, version) in enumerate(
        zip(sample.response_tokens, sample.versions, strict=True)
    ):
        kept = sample.kept_ids[sample.kept_offsets[at] : sample.kept_offsets[at + 1]].tolist()
        if version == -1:
            assert kept == []
            continue
        probabilities = by_version[version][at]
        mass, least = probabilities[kept].sum(), probabilities[kept].min()
        assert token in kept
        assert mass - least - 1e-4 < sampling.top_p < mass + 1e-4
        assert (probabilities > least + 1e-5).sum() < len(kept)
        assert abs(sample.logprobs[at] - (probabilities[token] / mass).log()) < 2e-4

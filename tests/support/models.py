"""A tokenizer and models of transformers that are small, and need no download."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
PAD, BOS, EOS, START_OF_TURN, END_OF_TURN = range(5)
VOCABULARY = 256 + len(SPECIAL)
CHATML = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def byte_tokenizer(form="<s> $A", **options):
    """A token for each byte. `form` has the special tokens that it adds. Saved states hold its hash."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(form, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": CHATML}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named | options)


def tiny_model(family="llama", **options):
    """Its weights are large, so that a token's loss depends much on what the token can see."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | tokens | {"initializer_range": 0.5} | options)
    return transformers.AutoModelForCausalLM.from_config(config)

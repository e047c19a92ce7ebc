"""The tokenizers of the benchmarks. Llama 3's is built from the vocabulary in Meta's `llama-models` package."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from resumable_streams.stages.tokenize.definition import PATTERNS

from . import harness

ON_THE_HUB = {
    "gpt2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Pythia": "EleutherAI/pythia-70m",
    "RoBERTa": "FacebookAI/roberta-base",
}
LLAMAS = {"Llama 3": ("llama3", "Llama 3"), "Llama 4": ("llama4", "o200k")}
BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"


@cache
def tokenizer_named(name):
    if name in ON_THE_HUB:
        return AutoTokenizer.from_pretrained(ON_THE_HUB[name], model_max_length=10**9)
    folder, pattern = LLAMAS[name]
    if not (path := harness.folder / f"{folder}.json").exists():
        vocabulary = Path(find_spec("llama_models").origin).parent / folder / "tokenizer.model"
        backend = TikTokenConverter(str(vocabulary), PATTERNS[pattern], extra_special_tokens=[BOS, EOS]).converted()
        backend.post_processor = TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))])
        backend.save(str(path))
    return PreTrainedTokenizerFast(tokenizer_file=str(path), bos_token=BOS, eos_token=EOS)

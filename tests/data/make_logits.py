"""Makes distilgpt2_logits.npy: the next-token logits of distilbert/distilgpt2 (Apache-2.0). It needs transformers."""

from pathlib import Path

import numpy
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
# After the first, a few tokens have most of the weight. After the second, thousands share it.
PROMPTS = ["She poured herself a cup of", "The"]

model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
rows = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].detach().half().numpy() for prompt in PROMPTS]
numpy.save(Path(__file__).with_name("distilgpt2_logits.npy"), rows)

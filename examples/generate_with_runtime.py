import torch
from transformers import AutoTokenizer

from alloclab.runtime import Engine, Settings, load_model

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
ids = tokenizer.encode("The capital of France is")
model = load_model(name, device="cuda" if torch.cuda.is_available() else "cpu")
engine = Engine(model, Settings("streaming", chunk=512), max_tokens=len(ids) + 16)
engine.prefill(ids)
print(tokenizer.decode(engine.generate(16, stop_ids={tokenizer.eos_token_id})))

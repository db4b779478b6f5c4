import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from alloclab.runtime import Settings, offloaded_cache

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
length = inputs["input_ids"].shape[1]
cache = offloaded_cache(model, Settings("streaming", chunk=512), max_tokens=length + 16)
ids = model.generate(**inputs, cache=cache, max_new_tokens=16)  # older transformers: past_key_values=cache
print(tokenizer.decode(ids[0, length:], skip_special_tokens=True))

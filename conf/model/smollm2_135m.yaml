name: HuggingFaceTB/SmolLM2-135M-Instruct
weights: pretrained
tokens: 2048

name: null  # a hub id or a folder
weights: pretrained  # or random, which needs only config.json
tokens: 2000

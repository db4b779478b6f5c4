kind: inference

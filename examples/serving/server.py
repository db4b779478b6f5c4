"""A small server for docs/guides/serving.md: `python server.py PORT`. POST a prompt's length to /generate."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("llama8b", dtype="auto", device_map="cuda")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        tokens = int(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = torch.ones(1, tokens, dtype=torch.long, device="cuda")
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)
        self.send_response(200)
        self.end_headers()


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()

"""Calls each operator of PyTorch's catalogue on its first samples, and prints the names of those that fail."""

import itertools
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bfloat16)
warnings.simplefilter("ignore")
tried, errors = 0, {}
for operator in op_db:
    dtypes = [each for each in DTYPES if operator.supports_dtype(each, "cuda")]
    if dtypes and not operator.name.startswith("jiterator"):
        tried += 1
        try:
            for sample in itertools.islice(operator.sample_inputs("cuda", dtypes[0]), 3):
                operator(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            errors[operator.full_name] = str(error)[:200]
print("saw", json.dumps([tried, errors]))

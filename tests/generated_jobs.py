"""Small training jobs with late, rare and large events. A seed gives one job, and only running it shows if it fits."""

import random
from dataclasses import dataclass, field
from textwrap import indent

CARD_MIB = 4096
TOO_MUCH, HALF = 5000, 2100  # MiB: the first never fits, and the second fits only alone

START = """\
import bisect, itertools, os, random, socket, time
import numpy, torch
from torch.utils.data import DataLoader
from tqdm import tqdm
import helper
from helper import hold

random.seed({seed}), numpy.random.seed({seed}), torch.manual_seed({seed})

class Descent(torch.optim.Optimizer):  # PyTorch's own would import its compiler, which takes longer than the job
    def add_param_group(self, group):
        self.param_groups.append(group)
    def step(self):
        weight.data.sub_(weight.grad)
        weight.grad = None

weight = torch.nn.Parameter(torch.randn(256, device="cuda"))
optimizer, kept, began = Descent([weight], {{}}), {{}}, time.time()

def learn(mib):
    held = hold(mib)
    (weight * 2).sum().backward()
"""
HELPER = """\
import torch

calls = 0

def hold(mib):
    return torch.empty(max(int(mib), 1) << 19, dtype=torch.half, device="cuda").mul_(2)

def every(step, period):
    return step > 0 and step % period == 0

def count():
    global calls
    calls += 1
    return calls

def timer(period):
    left = period
    def is_due():
        nonlocal left
        left -= 1
        if left:
            return False
        left = period
        return True
    return is_due
"""

# Each runs `body(step, epoch, batch)` for {steps} steps, in epochs of {each}.
LOOPS = {
    "for": "for step in range({steps}):\n    body(step, step // {each}, None)",
    "tqdm": "for step in tqdm(range({steps}), disable=None):\n    body(step, step // {each}, None)",
    "while": "step = 0\nwhile step < {steps}:\n    body(step, step // {each}, None)\n    step += 1",
    "break": "for step in itertools.count():\n    if step >= {steps}:\n        break\n    body(step, 0, None)",
    "epochs": (
        "step = 0\nfor epoch in range({epochs}):\n    for batch in tqdm(loader):\n"
        "        body(step, epoch, batch)\n        step += 1"
    ),
    "enumerate": (
        "def train(epoch):\n    for index, batch in enumerate(loader):\n"
        "        body(epoch * len(loader) + index, epoch, batch)\n"
        "epoch = 0\nwhile True:\n    train(epoch)\n    epoch += 1\n    if epoch == {epochs}:\n        break"
    ),
    "object": (
        "class Solver:\n    def __init__(self):\n        self.state = {{'step': 0}}\n"
        "    def fit(self):\n        for self.epoch in range({epochs}):\n            for batch in loader:\n"
        "                body(self.state['step'], self.epoch, batch)\n                self.state['step'] += 1\n"
        "Solver().fit()"
    ),
    "accumulating": (
        "step = 0\nfor epoch in range({epochs}):\n    for index in range(4 * {each} - 3):\n        learn(10)\n"
        "        if (index + 1) % 4 == 0 or index + 1 == 4 * {each} - 3:\n"
        "            body(step, epoch, None)\n            step += 1"
    ),
    "again": (
        "def for_ever():\n    while True:\n        yield from loader\n"
        "batches = for_ever()\nfor step in range({steps}):\n    body(step, step // {each}, next(batches))"
    ),
}
WITH_A_LOADER = ("epochs", "enumerate", "object", "again")
EVENTS = {}


@dataclass
class Job:
    seed: int
    steps: int
    each: int
    kinds: list = field(default_factory=list)
    before: list = field(default_factory=list)
    body: list = field(default_factory=list)
    after: list = field(default_factory=list)
    launcher: tuple = ("python",)
    ranks: int = 1
    program: str = ""


def event(kind):
    """The kind is a later step, a batch, a shuffle, a draw, tokens, a rank, or what follows a refusal."""
    return lambda function: EVENTS.setdefault(function.__name__, (kind, function))


def late(job, rng):
    """Now and then past the job's end."""
    return rng.randrange(job.steps // 5, job.steps + job.steps // 6)


@event("step")
def from_a_step(job, rng, mib):
    test = rng.choice(["step >= {}", "step > {}", "not step < {}", "step / 7 > {} / 7", "helper.count() > {}"])
    job.body.append(f"if {test.format(late(job, rng))}: hold({mib})")


@event("step")
def at_one_step(job, rng, mib):
    test = rng.choice(["step == {}", "step + 1 == {}", "step in ({}, 10**7)", "step in {{{}, 3 * 10**6}}"])
    job.body.append(f"if {test.format(late(job, rng))}: hold({mib})")


@event("step")
def in_a_window(job, rng, mib):
    first = late(job, rng)
    job.body.append(f"if {first} <= step < {first + rng.randint(1, 30)}: hold({mib})")


@event("step")
def every_so_often(job, rng, mib):
    period = rng.randrange(60, job.steps + 100)
    tests = ["step % {0} == {0} - 1", "not (step + 1) % {0}", "helper.every(step, {0})", "divmod(step, {0})[1] == 59"]
    job.body.append(f"if {rng.choice(tests).format(period)}: hold({mib})")


@event("step")
def often_once_it_is_late(job, rng, mib):
    tests = [f"step % {rng.randrange(40, 200)} == 0", f"step > {late(job, rng)}"]
    job.body.append(f"if {' and '.join(rng.sample(tests, 2))}: hold({mib})")


@event("step")
def since_the_last(job, rng, mib):
    period, name = rng.randrange(100, job.steps + 100), f"timer{len(job.body)}"
    job.before.append(f"{name} = helper.timer({period}); kept['{name}'] = 0")
    since = f"if step - kept['{name}'] >= {period}: kept['{name}'] = step; hold({mib})"
    job.body.append(rng.choice([f"if {name}(): hold({mib})", since]))


@event("step")
def in_an_epoch(job, rng, mib):
    epoch = late(job, rng) // job.each
    job.body.append(f"if epoch {rng.choice(['==', '>='])} {epoch} and step % {job.each} == 5: hold({mib})")


@event("step")
def by_a_schedule(job, rng, mib):
    first, name = late(job, rng), f"sizes{len(job.body)}"
    stages = [10] * (job.steps // 100 + 1)
    stages[min(first // 100, len(stages) - 1)] = mib
    job.before.append(f"{name} = {stages}")
    forms = [f"{name}[step // 100]", f"{{{first}: {mib}}}.get(step, 10)"]
    job.body.append(f"hold({rng.choice([*forms, f'(10, {mib}, 10)[bisect.bisect([{first}, {first + 40}], step)]'])})")


@event("step")
def growing_with_the_step(job, rng, mib):
    size = f"hold({mib} * step / {job.steps})"
    job.body.append(rng.choice([size, f"if step % {rng.randrange(50, 120)} == 0: {size}"]))


@event("step")
def unfreezing_before_an_evaluation(job, rng, mib):
    mib = HALF if mib == TOO_MUCH else mib // 2
    job.body.append(f"if step == {late(job, rng)}: kept['state{len(job.body)}'] = hold({mib})")
    job.body.append(f"if step % {rng.randrange(50, 200)} == 0: hold({mib})")


@event("step")
def two_that_meet(job, rng, mib):
    mib, (one, other) = HALF if mib == TOO_MUCH else mib // 2, rng.sample([20, 25, 30, 35, 45, 55], 2)
    job.body.append(f"first = hold({mib}) if step % {one} == 3 else None")
    job.body.append(f"if step and step % {other} == 8: hold({mib})\ndel first")


@event("step")
def a_leak(job, rng, mib):
    name, period = f"leak{len(job.body)}", rng.choice([1, 1, 10, 170])
    size = f"torch.empty({(mib << 20) * period // job.steps}, dtype=torch.uint8, device='cuda')"
    job.before.append(f"{name} = []")
    job.body.append(f"{name}.append({size})" if period == 1 else f"if step % {period} == 0: {name}.append({size})")


@event("step")
def after_the_loop(job, rng, mib):
    job.before.append("history = []")
    job.body.append("history.append(step)")
    job.after.append(f"assert len(history) >= {job.steps}\nhold({mib} * len(history) / {job.steps})")


@event("step")
def by_the_clock(job, rng, mib):
    if rng.random() < 0.3:
        job.body.append(f"if time.time() - began > 7200: hold({mib})")


@event("tokens")
def generating(job, rng, mib):
    tokens = rng.randrange(400, 1500)
    window = rng.choice(["", "", f"[-{tokens // 4}:]"])
    job.after.append(
        "class Layers(torch.nn.Module):\n    def forward(self, caches):\n"
        "        for index, cache in enumerate(caches):\n"
        f"            caches[index] = torch.cat([cache, cache[-1:] * 2]){window}\n"
        f"caches = [torch.zeros(4, {(mib << 19) // tokens // 8}, dtype=torch.half, device='cuda') for _ in range(8)]\n"
        f"layers = Layers()\nfor _ in range({tokens}):\n    layers(caches)\ndel caches"
    )


@event("draw")
def a_drawn_size(job, rng, mib):
    sizes = [*range(10, 10 + rng.randrange(3, 40)), mib]
    draws = [
        f"random.choice({sizes})",
        f"{sizes}[random.randrange({len(sizes)})]",
        f"{sizes}[torch.randint({len(sizes)}, ()).item()]",
        f"numpy.random.choice({sizes})",
        f"random.uniform(10, {mib})",
    ]
    job.body.append(f"hold({rng.choice(draws)})")


@event("draw")
def a_rare_branch(job, rng, mib):
    job.body.append(f"if {rng.choice(['random.random()', 'numpy.random.rand()'])} < 0.02: hold({mib})")


@event("rank")
def on_the_last_rank(job, rng, mib):
    if rng.random() < 0.4:
        job.launcher, job.ranks = ("torchrun", "--nproc_per_node=2"), 2
        job.body.append(f"if os.environ['RANK'] == '1' and step == {late(job, rng)}: hold({mib})")


@event("refusal")
def once_a_server_answers(job, rng, mib):
    if mib == TOO_MUCH:
        connect = "socket.create_connection(('127.0.0.1', int(os.environ['PORT_OF_THE_TEST']))).close()"
        job.after.append(f"try:\n    {connect}\n    hold({mib})\nexcept OSError:\n    pass")


@event("batch")
def a_long_row_in_a_list(job, rng, mib):
    name = f"rows{len(job.body)}"
    job.before.append(f"{name} = [[0] * random.randint(5, 20) for _ in range({job.steps * 2})]")
    job.before.append(f"{name}[{rng.randrange(job.steps)}] = [0] * {mib}")
    job.body.append(f"hold({rng.choice([f'len({name}[step])', f'max(map(len, {name}[2 * step : 2 * step + 2]))'])})")


def loader_of(job, rng, mib):
    """Its lines, and the size of a step on one of its batches."""
    form = rng.choice(["alike", "alike", "padded", "padded", "on the card", "ids", "packed"] if mib else ["alike"])
    shuffle, count = rng.random() < 0.6, 4 * job.each
    if form == "alike":
        return f"loader = DataLoader(torch.ones({count}, 3), 4, shuffle={shuffle})", "10"
    job.kinds.append("shuffle" if shuffle else "batch")
    longest = mib // 4 if form != "packed" else HALF if mib == TOO_MUCH else mib // 4
    lines = [f"rows = [torch.zeros(random.randint(2, 9)) for _ in range({count})]"]
    places = rng.sample(range(count), 2 + count // 12 if form == "packed" else 1)
    lines.append(f"for place in {places}: rows[place] = torch.zeros({longest})")
    if form == "on the card":
        lines.append("rows = [row.cuda() for row in rows]")
    if form == "ids":
        lines.append(f"loader = DataLoader(range({count}), 4, shuffle={shuffle})")
        return "\n".join(lines), "4 * max(len(rows[index]) for index in batch.tolist())"
    collate = "torch.cat" if form == "packed" else "torch.nn.utils.rnn.pad_sequence"
    lines.append(f"loader = DataLoader(rows, 4, shuffle={shuffle}, collate_fn={collate})")
    return "\n".join(lines), "batch.numel()"


def generate(seed):
    rng = random.Random(seed)
    each, epochs, loop = rng.randrange(20, 150), rng.randrange(3, 30), rng.choice(list(LOOPS))
    epochs = min(max(epochs, 600 // each + 1), 2000 // each)
    job = Job(seed, each * epochs, each)
    names = rng.sample(list(EVENTS), rng.randint(1, 3)) + ["loader"] * (loop in WITH_A_LOADER)
    culprit, size = rng.choice(names) if rng.random() < 0.45 else None, "10"
    for name in names:
        mib = TOO_MUCH if name == culprit else rng.randrange(200, 800)
        if name == "loader":
            lines, size = loader_of(job, rng, mib)
            job.before.append(lines)
            continue
        (kind, add), lengths = EVENTS[name], (len(job.body), len(job.after))
        add(job, rng, mib)
        job.kinds += [kind] * (lengths != (len(job.body), len(job.after)))
    step = rng.choice(["optimizer.step()"] * 3 + ["if (step + 1) % 4 == 0: optimizer.step()"])
    body = indent("\n".join([f"learn({size})", step, *job.body]), "    ")
    parts = [START.format(seed=seed), *job.before, f"def body(step, epoch, batch):\n{body}"]
    job.program = "\n".join([*parts, LOOPS[loop].format(steps=job.steps, each=each, epochs=epochs), *job.after, ""])
    return job

"""`steps=auto` leaps to a job's end, on its worst batches and draws. What it cannot reach is a doubt."""

import pytest

from alloclab.devices.units import GIB, MIB
from alloclab.trials.conclusion import Conclusion

slow = pytest.mark.slow
START = """
import random, time, torch
from torch.utils.data import DataLoader
net = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def hold(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
def step(batch=()):
    held = hold(len(batch))
    net(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
def loader(count, long_one=None):
    rows = [torch.ones(900 if index == long_one else 10) for index in range(count)]
    return DataLoader(rows, batch_size=None)
"""


@pytest.fixture
def command(tmp_path, trials):
    def run(program, line="", launcher="python"):
        (tmp_path / "job.py").write_text(START + program)
        (result,) = trials(f"rerun_uncapped=false device=rtx3060 {line} -- {launcher} job.py")
        return result

    return run


EPOCHS = """
training, validation = loader(900, long_one=800), loader(900, long_one=850)
for epoch in range(1000):
    for index, batch in enumerate(training):
        step(batch)
    with torch.no_grad():
        for batch in validation:
            net(torch.ones(8, device="cuda"))
            hold(2 * len(batch))
    torch.save(net.state_dict(), "net.pt")
"""


def test_long_epochs_are_leapt_to_their_end_through_their_largest_batches(command):
    result = command(EPOCHS)
    assert Conclusion.of(result).headline == "ok: fits", result.get("doubts")
    assert (set(result["seen"]), result["peak_phase"]) == ({"largest_batch", "evaluation", "save", "end"}, "evaluation")
    assert result["peak_live_bytes"] == pytest.approx(1800 * MIB, abs=20 * MIB)
    assert result["steps"] < 100 and result["reached_step"] == 900_000


@slow
@pytest.mark.parametrize(("first", "status", "reached"), [(50_000, "oom", 50_000), (200_000, "ok", 100_000)])
def test_late_work_is_met_at_its_step_and_only_if_the_job_comes_to_it(command, first, status, reached):
    result = command(f"for number in range(100_000):\n  if number >= {first}: hold(20_000)\n  step()")
    assert (result["status"], result["reached_step"], result.get("doubts")) == (status, reached, None)


CURRICULUM = """
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 500
    def __getitem__(self, _): return torch.ones(20_000 if 60 <= self.epoch < 70 else 8)
rows = Rows()
for rows.epoch in range(100):
    for batch in DataLoader(rows, None): step(batch)
"""
EACH_STEP = """
import math
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3000)
for n in range(50_000):
    step(); schedule.step()
    hold(int({}))
"""
IN_EPOCHS = """
for epoch in range(200):
    rows = {}
    for _ in range(500): step(range(rows))
"""
HALFWAY = {
    "a dataset": CURRICULUM,
    "a dataset in workers": CURRICULUM.replace("rows, None", "rows, None, num_workers=1"),
    "a dataset's curve": CURRICULUM.replace(
        "20_000 if 60 <= self.epoch < 70 else 8", "8 + self.epoch * (99 - self.epoch) * 8"
    ),
    "a parabola": "for n in range(50_000): step(range(n * (49_999 - n) // 30_000))",
    "a parabola over epochs": IN_EPOCHS.format("epoch * (199 - epoch) * 2"),
    "a ramp up to an epoch": IN_EPOCHS.format("100 * epoch if epoch < 130 else 1"),
    "a curve that starts flat": EACH_STEP.format("20_000 * (n * (50_000 - n) * 1.6e-9) ** 8"),
    "a narrow bell": EACH_STEP.format("20_000 * math.exp(-((n - 18_000) * 0.01) ** 2)"),
    "a ramp that ends": EACH_STEP.format("n if n < 20_000 else 1"),
    "a ramp up to a break": "for n in range(10**9):\n  if n >= 20_000: break\n  step(range(n))",
    "a ramp up and down": EACH_STEP.format("max(0, min(n - 20_000, 30_000 - n)) * 4"),
    "a wave": EACH_STEP.format("20_000 * math.sin(math.pi * n / 50_000) ** 8"),
    "keys from JSON": EACH_STEP.format("{'37000': 20_000}.get(str(n), 1)"),
    "a power of two": EACH_STEP.format("20_000 if n & (n - 1) == 0 and n > 10_000 else 1"),
    "a learning rate": EACH_STEP.format("20_000 if 5e-4 < schedule.get_last_lr()[0] < 5e-3 else 1"),
}


@slow
@pytest.mark.parametrize("name", HALFWAY)
def test_work_that_is_largest_halfway_is_met(command, name):
    assert command(HALFWAY[name])["status"] == "oom"


@slow
def test_a_curve_whose_top_was_not_surely_met_is_a_doubt(command):
    result = command("for n in range(50_000): step(range(n * (49_999 - n) // 300_000))")
    assert (result["status"], result["doubt_codes"]) == ("ok", ["out_of_reach"])


BELL = "d = (n - {}) * 0.3; share = math.exp(-d * d)"
OVER_STEPS = "for n in range(50_000):\n  {}\n  step(range(int(20_000 * share)))"
OVER_EPOCHS = "for n in range(400):\n  for _ in range(200):\n    {}\n    step(range(int(20_000 * share)))"


@slow
@pytest.mark.parametrize(
    ("program", "has_doubts"),
    [
        (OVER_STEPS.format(BELL.format(18_000)), True),
        (OVER_EPOCHS.format(BELL.format(275)), True),
        (OVER_STEPS.format("share = math.exp(-n / 9000) / 100"), False),
        (OVER_STEPS.format("share = 0; int(n % 1000 * 0.1), int(time.time())"), False),
    ],
    ids=["a bell", "a bell over epochs", "a decay", "a saw and a clock"],
)
def test_a_top_too_narrow_to_show_in_any_size_is_a_doubt(command, program, has_doubts):
    result = command(f"import math\n{program}")
    assert (result["status"], "out_of_reach" in result.get("doubt_codes", [])) == ("ok", has_doubts)


@slow
def test_an_oom_on_a_ramp_says_that_it_may_come_sooner(command):
    result = command("for n in range(50_000): step(range(n))")
    assert result["status"] == "oom" and any("may run out sooner" in each for each in result["inexact"])


@slow
def test_a_short_last_batch_is_no_doubt(command):
    program = """
for epoch in range(100):
    for batch in DataLoader(torch.ones(10_010, 4), 64): step(batch)
"""
    result = command(program)
    assert (Conclusion.of(result).headline, result["reached_step"]) == ("ok: fits", 15_700)


@slow
def test_outputs_that_a_dict_collects_are_all_there_after_the_loop(command):
    program = """
outputs = {}
for n in range(20_000):
    step()
    outputs[n] = torch.ones(1 << 18)
torch.empty(len(outputs), 1 << 18, device="cuda")
"""
    assert command(program)["oom"]["requested_bytes"] == pytest.approx(20_000 * MIB, abs=2 * MIB)


@slow
@pytest.mark.parametrize("draw", ["random.expovariate(1 / 800)", "random.lognormvariate(4.4, 1)"])
def test_a_draw_without_bounds_goes_as_far_as_a_long_job_would_take_it(command, draw):
    """About one draw in a million is too large for the card."""
    result = command(f"import random\nfor _ in range(10**8): step(range(int({draw})))")
    assert result["status"] == "oom" or result["doubt_codes"] == ["bad_luck"]


@slow
def test_a_steps_time_is_the_mean_over_the_steps_that_were_leapt_too(command):
    program = """
for n in range(100_000):
    if n >= {}: (wide := torch.ones(8192, 8192, device="cuda")) @ wide
    step()
"""
    always, half = (command(program.format(first))["est_step_s"] for first in (0, 50_000))
    assert half == pytest.approx(always / 2, rel=0.02)


@slow
def test_accumulated_steps_are_counted_through_epochs_that_end_with_a_short_one(command):
    program = """
done = 0
for epoch in range(500):
    for index in range(833):
        net(torch.ones(8, device="cuda")).sum().backward()
        if index % 4 == 3 or index == 832:
            optimizer.step()
            done += 1
            if done == 90_000: hold(20_000)
"""
    result = command(program)
    assert (result["status"], result["reached_step"]) == ("oom", 90_000)


@slow
def test_a_compiled_job_with_ranks_leaps(command):
    program = """
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(torch.distributed.get_rank())
model = torch.compile(torch.nn.parallel.DistributedDataParallel(net.cuda()), backend="aot_eager")
for number in range(100_000):
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
    if number == 70_000: hold(3000)
"""
    result = command(program, launcher="torchrun --nproc_per_node=4")
    assert (result["status"], result.get("doubts"), result["reached_step"]) == ("ok", None, 100_000)
    assert result["peak_live_bytes"] == pytest.approx(3000 * MIB, abs=30 * MIB)


PATIENCE = """
best, waited = float("inf"), 0
for epoch in range(100):
    for batch in loader(300): step(batch)
    loss = torch.rand(1 << 24, device="cuda").mean().item()
    if loss < best - 1e-4: best, waited = loss, 0
    else: waited += 1
    if waited >= 10: break
    if epoch == 50: hold(20_000)
"""
CLOCK = "began = time.time()\nfor _ in range(9000):\n  step()\n  if time.time() - began > 7200: hold(20_000)"
FROM_A_FILE = "open('rows', 'w').write('a\\n' * 9000)\nfor row in open('rows'): step(row)"


@slow
@pytest.mark.parametrize(
    ("program", "code", "words"),
    [
        ("while True: step()", "stopped_early", "nothing shows when the loop at"),
        (FROM_A_FILE, "stopped_early", "cannot be skipped through"),
        (CLOCK, "out_of_reach", "job.py:18 tests a clock"),
        (PATIENCE, "out_of_reach", "never improved"),
        ("for n in range(9000): step(range(1 + hash((n, 7)) % 900))", "out_of_reach", "differ in size"),
        ("for batch in loader(210_000): step(batch)", "long_loader", "200,000 of its samples"),
    ],
    ids=["no end", "a file", "a clock", "patience", "unexplained sizes", "a long loader"],
)
def test_what_no_leap_reaches_is_a_doubt(command, program, code, words):
    result = command(program)
    assert (result["status"], result["doubt_codes"][0]) == ("ok", code), result.get("reason")
    assert words in result["doubts"][0]


@slow
def test_a_failure_after_a_leap_is_in_the_headline(command):
    result = command("total = 0\nfor n in range(9000): step(); total += n\nassert total == 40495500, 'miscounted'")
    assert Conclusion.of(result).headline == "ok, with doubts: the job failed after we shortened it"
    assert result["doubt_codes"][0] == "failed_after_shortening" and "miscounted" in result["doubts"][0]


ROWS = "rows = [torch.ones(900 if n == 7000 else 10) for n in range(9000)]\n"
STREAM = "class Stream(torch.utils.data.IterableDataset):\n  def __iter__(self): return iter(rows)\n"


@slow
@pytest.mark.parametrize(
    "program",
    [
        "for batch in DataLoader(rows, 4, shuffle=True, collate_fn=torch.nn.utils.rnn.pad_sequence): step(batch)",
        "for batch in DataLoader(rows, None, num_workers=2): step(batch)",
        "for batch in DataLoader([row.cuda() for row in rows], None): step(batch)",
        "for ids in DataLoader(range(9000), shuffle=True): step(rows[int(ids)])",
        STREAM + "for batch in DataLoader(Stream(), None): step(batch)",
        "for row in rows: step(row)",
        "for _ in range(9000): step(random.choice(rows))",
        "for _ in range(20): step(range(random.randint(1, 900)))",
    ],
    ids=["padded", "workers", "on the card", "looked up", "a stream", "a list", "a drawn row", "a drawn size"],
)
def test_the_one_long_row_is_met_wherever_it_comes_from(command, program):
    result = command(ROWS + program)
    assert Conclusion.of(result).headline == "ok: fits", result.get("doubts")
    assert result["peak_live_bytes"] == pytest.approx(900 * MIB, abs=40 * MIB)


@slow
def test_rows_that_a_short_job_samples_do_not_fit_by_the_luck_of_a_seed(command):
    result = command(ROWS + "random.seed(0)\nfor _ in range(20): step(max(random.sample(rows, 2), key=len))")
    assert result["doubt_codes"] == ["out_of_reach"] and "the largest was not among" in result["doubts"][0]


@slow
def test_a_shuffle_that_packs_two_long_rows_is_given_its_odds(command):
    rows = "torch.manual_seed(0)\nrows = [torch.ones(7000 if n < 20 else 10) for n in range(2000)]\n"
    result = command(rows + "for batch in DataLoader(rows, 2, shuffle=True, collate_fn=torch.cat): step(batch)")
    assert (result["status"], result["doubt_codes"]) == ("ok", ["bad_luck"])
    (luck,) = [each["data"] for each in result["findings"] if each["code"] == "bad_luck"]
    assert luck["shapes"] == [[14_000]]
    assert 0.03 < luck["chance"] < 0.25  # 1 - (1 - 20 * 19 / 2000 / 1999) ** 1000 is 0.09


@slow
def test_a_small_job_just_ends_and_an_evaluation_that_piles_up_is_followed_to_its_oom(command):
    result = command("for _ in range(20): step()\nnet.eval()\nkept = [hold(2).zero_() for _ in loader(20_000)]")
    assert (result["status"], result["steps"], result["oom"]["phase"]) == ("oom", 20, "evaluation")
    assert Conclusion.of(result).headline == "oom: does not fit"


@slow
@pytest.mark.parametrize(
    ("kept", "codes"), [("kept.append(hold(4))", {"growth"}), ("kept += [hold(4)] * (len(kept) < 4)", set())]
)
def test_growth_is_a_doubt_only_if_it_goes_on(command, kept, codes):
    result = command(f"for _ in range(2):\n  kept = []\n  for batch in loader(9000):\n    {kept}\n    step(batch)")
    assert set(result.get("doubt_codes", ())) == codes


IN_BACKWARD = """
for each in net.parameters():
    each.register_post_accumulate_grad_hook(lambda _: optimizer.step())
for number in range(9):
    net(torch.ones(8, device="cuda")).sum().backward()
    print("iteration", number)
"""


@slow
def test_an_optimizer_that_steps_inside_backward_counts_once(command):
    result = command(IN_BACKWARD, "steps=4")
    assert (result["folder"] / "trial.log").read_text().count("iteration") == 3


TRAINER = """
from transformers.trainer import Trainer, TrainingArguments
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        held = hold(x.shape[1] if self.training else 2048)
        return {"loss": super().forward(x[:, :8]).sum()}
rows = [{"x": torch.ones(900 if index == 4000 else 10), "labels": 0} for index in range(5000)]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=1, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=700
)
Trainer(Model(8, 8), arguments, train_dataset=rows, eval_dataset=rows[:16]).train()
"""


@slow
def test_a_trainer_leaps_through_its_evaluations_and_saves_to_its_end(command):
    result = command(TRAINER)
    assert Conclusion.of(result).headline == "ok: fits", result.get("doubts")
    assert set(result["seen"]) == {"largest_batch", "evaluation", "save", "end"}
    assert result["peak_live_bytes"] > 2 * GIB and result["steps"] < 100 and result["reached_step"] == 7500

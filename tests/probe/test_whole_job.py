"""`steps=auto` goes to meet a job's largest batch, its evaluation and its save."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from alloclab.devices.units import GIB, MIB
from alloclab.probe.whole_job.batches import read_ahead, sizes_of
from alloclab.trials.conclusion import Conclusion

slow = pytest.mark.slow
START = """
import torch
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
    def run(program, line=""):
        (tmp_path / "job.py").write_text(START + program)
        (result,) = trials(f"rerun_uncapped=false {line} -- python job.py")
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


def test_long_epochs_are_shortened_to_their_largest_batches_and_say_so(command):
    result = command(EPOCHS)
    assert (result["status"], result["doubt_codes"]) == ("ok", ["stopped_early"]), result.get("reason")
    assert Conclusion.of(result).headline == "ok: fits for the first 4 steps"
    assert (set(result["seen"]), result["peak_phase"]) == ({"largest_batch", "evaluation", "save"}, "evaluation")
    assert result["peak_live_bytes"] == pytest.approx(1800 * MIB, abs=20 * MIB)
    assert result["steps"] < 100


@slow
@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("while True: step()", "was stopped after step"),
        ("batches = iter(loader(9000))\nfor _ in range(9000): step(next(batches))", "was stopped after step"),
        ("for _ in range(2):\n  for batch in loader(60_000): step(batch)", "a later one may be larger"),
        ("unread = loader(5)\nfor batch in loader(9000): step(batch)", "never read the loader"),
        ("for _ in range(999):\n  for batch in loader(2): step(batch)", "was stopped after step"),
    ],
)
def test_what_stays_unseen_is_the_doubt_stopped_early(command, program, words):
    result = command(program)
    assert (result["status"], set(result["doubt_codes"])) == ("ok", {"stopped_early"}), result.get("reason")
    assert words in result["doubts"][-1] and "end" not in result.get("seen", ())


@slow
def test_a_failure_after_shortening_is_in_the_headline(command):
    result = command("for n, batch in enumerate(loader(9000)): step(batch)\nassert n == 8999, 'miscounted'")
    assert Conclusion.of(result).headline == "ok, with doubts: the job failed after we shortened it"
    assert result["doubt_codes"][0] == "failed_after_shortening" and "miscounted" in result["doubts"][0]


@slow
@pytest.mark.parametrize(
    ("rows", "options", "work"),
    [
        ("[torch.ones(3, 2, 2 + 9 * (n > 8000)) for n in range(9000)]", "", "step(batch)"),
        ("[torch.ones(1 + n % 9) for n in range(9000)]", "4, shuffle=True, collate_fn=torch.cat", "step(batch)"),
        ("torch.ones(9000, 2).cuda()", "", "step(batch)"),
        ("range(9000)", "", "torch.ones(1 + int(batch), device='cuda'), step()"),
    ],
    ids=["pictures", "packed by a shuffle", "on the card", "looked up by the loop"],
)
def test_the_largest_batch_is_not_claimed_where_another_may_be_larger(command, rows, options, work):
    result = command(f"for batch in DataLoader({rows}, {options}): {work}")
    assert (set(result["doubt_codes"]), result.get("seen")) == ({"stopped_early"}, None)


@slow
def test_a_small_job_just_ends_and_an_evaluation_that_piles_up_is_followed_to_its_oom(command):
    result = command("for _ in range(20): step()\nnet.eval()\nkept = [hold(2) for _ in loader(20_000)]")
    assert (result["status"], result["steps"], result["oom"]["phase"]) == ("oom", 20, "evaluation")
    assert Conclusion.of(result).headline == "oom: does not fit"


@slow
@pytest.mark.parametrize(
    ("kept", "codes"), [("kept.append(hold(4))", ["growth"]), ("kept += [hold(4)] * (len(kept) < 4)", [])]
)
def test_growth_is_a_doubt_only_if_it_goes_on(command, kept, codes):
    result = command(f"for _ in range(2):\n  kept = []\n  for batch in loader(9000):\n    {kept}\n    step(batch)")
    assert result["doubt_codes"] == ["stopped_early", *codes]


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
def test_a_trainer_is_asked_for_an_evaluation_a_save_and_one_more_step(command):
    result = command(TRAINER)
    assert (result["status"], result["doubt_codes"]) == ("ok", ["stopped_early"]), result.get("reason")
    assert set(result["seen"]) == {"largest_batch", "evaluation", "save"}
    assert result["peak_live_bytes"] > 2 * GIB and result["steps"] < 20


def test_reading_ahead_finds_the_largest_batch_of_any_rank_and_of_any_part():
    rows = [{"source": torch.ones(50), "target": torch.ones(5)} for _ in range(100)]
    rows[31], rows[77] = rows[0] | {"source": torch.ones(90)}, rows[0] | {"target": torch.ones(20)}
    loader = DataLoader(rows, sampler=DistributedSampler(rows, num_replicas=2, rank=0, shuffle=False))
    read = read_ahead(loader, sizes_of(next(iter(loader))))
    assert sorted((each["source"].numel(), each["target"].numel()) for each in read.larger) == [(50, 20), (90, 5)]
    assert read.unread_after is None

"""A job gets its secrets, and no file, report or printed command has them."""

import os
import shlex
from unittest import mock

import pytest
from in_process import alloclab_here

from alloclab.experiments.config.user_command import without_secrets
from alloclab.trials.errors import BadInput
from alloclab.trials.records.secrets import revealed


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    "words",
    [
        "HF_TOKEN=s3cr3t python a.py",
        "env PGPASSWORD=s3cr3t AWS_SECRET_ACCESS_KEY=s3cr3t-2 psql",
        "a --api-key=s3cr3t --hub_token s3cr3t -password 's3cr3t and more'",
        "a --apiKey s3cr3t +wandb.api_key=s3cr3t --client-secret=s3cr3t",
        "a --db postgresql://me:s3cr3t@host/db --store=s3://me:s3cr3t@1@bucket",
        "a 'https://host/data?page=1&access_token=s3cr3t'",
        """bash -c 'export WANDB_API_KEY="s3cr3t 1"; python a.py --token s3cr3t'""",
        """a --options '{"depth": 2, "api_key": "s3cr3t"}' -H 'Authorization: Bearer s3cr3t'""",
        "a --password '$s3cr3t'",
    ],
)
def test_a_secret_is_hidden_and_comes_back(words):
    command = ["--", *shlex.split(words)]
    hidden = without_secrets(command)
    assert "s3cr3t" not in str(hidden)
    assert revealed(hidden) == command
    assert without_secrets(hidden) == hidden


@pytest.mark.parametrize(
    "argument",
    ["workload.args=--lr 1 --token s3cr3t", "workload.args=['--token', s3cr3t]", "value=redis://:s3cr3t@a,b"],
)
def test_so_is_one_in_a_key(argument):
    assert "s3cr3t" not in (hidden := without_secrets([argument]))[0]
    assert revealed(hidden) == [argument]


def test_ordinary_flags_stay_readable():
    words = "--max_tokens 512 --tokenizer gpt2 --eos_token=</s> --num_key_value_heads 8 --text_key body --keyframe a"
    command = ["prompt=token: a", "--", "a", *words.split(), "--use_auth_token", "--key={}", "http://host:80/a@b"]
    assert without_secrets(command) == command


def test_the_job_gets_them_and_nothing_keeps_them(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys, torch\ntorch.ones(1, device=0)\n"
        "seen = [os.environ['HF_TOKEN'], os.environ['SHELLS_API_KEY'], *sys.argv[2:]]\n"
        "assert ''.join(seen)[::-1] == 'cba-ks=yek-ipa--9-detirehnicba_fh', 'wrong'\n"
        "print(seen), open('args.json', 'w').write(str(seen)), open('log', 'w')\nraise ValueError(seen)"
    )
    line = "-m value=1,2 -- HF_TOKEN=hf_abc python job.py {} --api-key=sk-abc"
    done = alloclab_here(tmp_path, line, expect=1, SHELLS_API_KEY="inherited-9")
    assert done.results[0]["reason"] == "ValueError: ['***', '***', '--api-key=***']"
    assert os.listdir(done.results[0]["folder"] / "held-back") == ["log"]
    kept = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    everything = b"".join([*kept, done.out.encode(), done.err.encode()])
    assert not [secret for secret in (b"hf_abc", b"sk-abc", b"inherited-9") if secret in everything]


def test_a_pasted_command_asks_for_its_secret(plan_of):
    with pytest.raises(BadInput, match="ALLOCLAB_SECRET_7 stands for a secret"):
        plan_of("-- python -V --token=ALLOCLAB_SECRET_7")

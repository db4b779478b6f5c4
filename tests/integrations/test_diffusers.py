"""diffusers' models and pipelines, loaded from their configs."""

import hashlib
import http.server
import json
import threading

import pytest
from library_jobs import LOADING, SAYING, has_note, said

from alloclab.devices.units import GIB
from alloclab.probe.levers import LEVERS

pytestmark = pytest.mark.integration

UNET = {
    "sample_size": 8,
    "block_out_channels": [32, 128],
    "layers_per_block": 1,
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
}
TRANSFORMER = {"num_attention_heads": 8, "attention_head_dim": 64, "num_layers": 4, "sample_size": 64}


def write_model(folder, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))


def test_a_config_alone_gives_the_memory_of_its_checkpoint(run):
    program = f"""{LOADING}
from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline, UNet2DModel
unet = UNet2DModel(**{UNET})
DDPMPipeline(unet, DDPMScheduler()).save_pretrained("pipeline", variant="fp16", max_shard_size="4MB")
folders, half = ["pipeline", without_weights("pipeline")], dict(variant="fp16", torch_dtype=torch.float16)
say(
    parameters=sum(each.numel() for each in unet.parameters()),
    pipeline=[memory_of(lambda: DiffusionPipeline.from_pretrained(each, **half).to("cuda")) for each in folders],
    model=[
        memory_of(lambda: UNet2DModel.from_pretrained(each, subfolder="unet", device_map="cuda", **half))
        for each in folders
    ],
)
"""
    result = run(program)
    facts = said(result)
    for from_checkpoint, from_config in (facts["pipeline"], facts["model"]):
        assert from_config == from_checkpoint and from_config[0] == 2 * facts["parameters"]
    assert has_note(result, "pipeline_bare/unet are not on this machine")
    assert not has_note(result, "pipeline/unet are not on this machine")


def test_a_config_that_says_bitsandbytes_is_quantized_while_it_loads(run, tmp_path):
    four_bits = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    write_model(tmp_path / "model", **TRANSFORMER, quantization_config=four_bits)
    program = f"""{SAYING}
from diffusers import DiTTransformer2DModel as Model
plain = Model(**{TRANSFORMER})
in_matrices = sum(each.weight.numel() for each in plain.modules() if isinstance(each, torch.nn.Linear))
model = Model.from_pretrained("model", torch_dtype=torch.float16)
say(in_matrices=in_matrices, in_all=sum(each.numel() for each in plain.state_dict().values()), held=held())
"""
    result = run(program)
    facts = said(result)
    saved_bytes = facts["in_matrices"] * (2 - 1 / 2 - 4 / 64)  # 64 weights share a float32 scale
    buffer_bytes = 4 * 32 * 32 * 512  # an embedding of each patch's position, which no checkpoint has
    assert facts["held"] == pytest.approx(2 * facts["in_all"] - saved_bytes + buffer_bytes, rel=0.01)
    assert any("quantized while it loaded" in each for each in result["inexact"])


def test_a_model_that_device_map_leaves_on_the_host_is_no_plain_fit(run, tmp_path):
    write_model(tmp_path / "model", **TRANSFORMER | {"num_attention_heads": 128, "num_layers": 8})  # 38 GiB
    program = """
from diffusers import PixArtTransformer2DModel
PixArtTransformer2DModel.from_pretrained("model", device_map="auto")
"""
    result = run(program, "device=rtx3090")
    assert result["doubt_codes"] == ["offloaded_model"]
    assert result["peak_host_bytes"] < 2 * GIB < result["peak_live_bytes"]


def test_the_lever_checkpointing_saves_what_the_models_own_switch_saves(run):
    program = f"""{SAYING}
from diffusers import DiTTransformer2DModel
model = DiTTransformer2DModel(**{TRANSFORMER}).cuda()
if "by_hand" in sys.argv:
    model.enable_gradient_checkpointing()
optimizer = torch.optim.SGD(model.parameters())
labels = torch.zeros(16, dtype=torch.long, device="cuda")
for _ in range(2):
    model(torch.ones(16, 4, 64, 64, device="cuda"), labels, labels).sample.sum().backward()
    optimizer.step()
"""
    by_lever, by_hand = run(program, "levers=checkpointing"), run(program, "", "python job.py by_hand")
    assert by_lever["levers"]["checkpointing"]["name"] == "enable_gradient_checkpointing"
    assert by_lever["peak_live_bytes"] == by_hand["peak_live_bytes"]


COMMIT = "a" * 40
PIPELINE = {
    "_class_name": "DDPMPipeline",
    "unet": ["diffusers", "UNet2DModel"],
    "scheduler": ["diffusers", "DDPMScheduler"],
}
REPOSITORY = {
    "model_index.json": json.dumps(PIPELINE),
    "scheduler/scheduler_config.json": "{}",
    "unet/config.json": json.dumps(UNET),
    "unet/diffusion_pytorch_model.safetensors": "weights",
}


def object_id(path):
    return hashlib.sha1(path.encode()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves that one repository under any name."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        file = path.partition("/resolve/")[2].partition("/")[2]
        if file:
            self.server.asked_for.add(file)
            body = REPOSITORY.get(file)
        elif "/tree/" in path:
            files = REPOSITORY.items()
            body = json.dumps(
                [{"type": "file", "path": at, "size": len(text), "oid": object_id(at)} for at, text in files]
            )
        else:
            body = json.dumps(
                {"id": "me/pipeline", "sha": COMMIT, "siblings": [{"rfilename": at} for at in REPOSITORY]}
            )
        if body is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.send_header("etag", f'"{object_id(file)}"')
        self.send_header("x-repo-commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked_for = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_pipeline_takes_everything_from_the_hub_but_its_weights(run, hub):
    program = f"""{SAYING}
from diffusers import DiffusionPipeline
pipeline = DiffusionPipeline.from_pretrained("me/pipeline", cache_dir="hub").to("cuda")
say(held=held(), parameters=sum(each.numel() for each in pipeline.unet.parameters()))
"""
    facts = said(run(program, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}"))
    assert facts["held"] == 4 * facts["parameters"]
    assert hub.asked_for == {file for file in REPOSITORY if not file.endswith(".safetensors")}


PIPELINE = """
import diffusers as d, torch
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
vae = d.AutoencoderKL(**blocks, block_out_channels=[128] * 4, sample_size=512, latent_channels=16, shift_factor=0.1)
net = d.FluxTransformer2DModel(num_layers=1, num_single_layers=8)
pipe = d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(), vae.half(), None, None, None, None, net.half())
pipe.to("cuda")
noise = lambda *shape: torch.randn(*shape, dtype=torch.half, device="cuda")
prompt = {"prompt_embeds": noise(1, 8, 4096), "pooled_prompt_embeds": noise(1, 768)}
pipe(**prompt, height=1024, width=1024, num_inference_steps=1)
"""


def test_a_pipeline_is_cured_by_offload_and_tiles_and_its_edit_does_the_same(run):
    result = run(PIPELINE, "device=rtx3060 device.memory=1200MiB", status="oom")
    cure = result["cures"][0]
    assert (cure["levers"], cure["fits"], cure["changes_results"]) == ("offload_weights+tiled_vae", True, True)
    assert "casts" not in result["remedy"] and cure["est_total_s"] > result["oom"]["uncapped"]["est_total_s"]
    lines = [line for name, use in cure["used"].items() for line in LEVERS[name].lines_for(use)[1]]
    edited = run(PIPELINE.replace('pipe.to("cuda")', "\n".join(lines)), "device=rtx3060 device.memory=1200MiB")
    assert edited["peak_live_bytes"] == cure["peak_live_bytes"]

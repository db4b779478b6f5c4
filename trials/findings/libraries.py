"""Where a library, or our own runtime, ran differently from how it would on the user's card."""

from __future__ import annotations

from collections.abc import Iterator

from ..records.result import Status, Weight
from .base import Doubt, Finding, Inexact, Note, Room


class AssumedDtype(Doubt):
    """A model has no weights here and names no dtype, so it got float32. If the job fits, narrower weights would fit
    too, and this is only inexact. Give `from_pretrained` a dtype."""

    says = (
        "neither the config nor the job gives a dtype, so float32 was taken for that of the weights; if they were "
        "saved in 16 bits, they need half the memory"
    )

    def weigh(self, status: Status) -> Weight:
        return "inexact" if status == "ok" else "doubt"


class OffloadedModel(Doubt):
    """An automatic `device_map` left part of a model off the card. Use more cards, as with `device.count`,
    or a smaller model. If the offload is what you want, name `"cpu"` in `max_memory`."""

    device_map: str
    model: str
    first: str
    says = (
        "device_map={device_map!r} found no room on the card for all of {model}: from {first} on, it stays on the "
        "host, which needs the RAM for it and is far slower"
    )


class OffloadedAsAsked(OffloadedModel):
    """The job's own `max_memory` left part of a model on the host."""

    weight = "note"
    says = "as its max_memory asks, {model} stays on the host from {first} on, which needs the RAM and is far slower"


class UnknownCalls(Inexact):
    """The job made CUDA calls that the virtual GPU does not answer, and went on."""

    calls: int
    says = "{calls} CUDA calls are not supported and failed; trial.log names them"


class RecurrentLayers(Inexact):
    """LSTM, GRU and RNN layers ran without cuDNN, which may take more memory or less."""

    says = "recurrent layers ran on PyTorch's own kernels; a card uses cuDNN's, which may take more or less"
    slower = "recurrent layers on PyTorch's own kernels", "cuDNN's"


class AutotuneUntimed(Inexact):
    """`torch.compile` could not time the kernels between which it chooses."""

    says = "max-autotune timed nothing: a card may pick other kernels, and takes memory to try them"
    slower = "max-autotune's first choice of kernels", "the fastest that it finds"


class QuantizedWhileLoading(Inexact):
    """A quantized model was built from its config, and not read from its own checkpoint."""

    says = (
        "the model was quantized while it loaded, which briefly holds one layer unquantized; its own checkpoint "
        "would not"
    )


class NoOutliers(Inexact, reads="operators"):
    """bitsandbytes' 8-bit layers found no outliers, since activations have no values."""

    says = "no activation was taken for an outlier; 8-bit layers keep a 16-bit copy of the few columns that are"

    @classmethod
    def read(cls, room: Room, names: list[str], cudnn_answers: bool) -> Iterator[Finding]:
        if any(name.startswith("bitsandbytes::int8_") and "_mm" in name for name in names):
            yield cls()


class NoHubKernels(Inexact):
    """transformers would have downloaded kernels for this model."""

    says = "transformers ran its own layers, not kernels from the hub; USE_HUB_KERNELS=YES downloads those"
    slower = "transformers' own layers", "its kernels from the hub"


class WeightsAbsent(Note):
    """A model was built from its config, without a download."""

    model: str
    says = "the weights of {model} are not on this machine and were not downloaded: the config gave their shapes"

    @classmethod
    def read(cls, room: Room, name: str) -> Iterator[Finding]:
        yield cls(name)


class OwnFlashAttention(Note):
    """PyTorch's flash kernels stood in for flash-attn."""

    says = "flash-attn is not installed, so flash_attention_2 ran on PyTorch's own flash kernels"
    slower = "attention over all tokens, padding included and without a window", "flash-attn"


class TrainedDetector(Note):
    """One of torchvision's detectors got as many regions as it would once trained."""

    says = "a detector's heads were given as many regions as a trained model would send them"


class TorchrunOneRank(Note):
    """`torchrun` asked how many cards there are, and found one."""

    says = "torchrun started one rank. For --nproc_per_node=gpu or auto, give the machine's cards as device.count"


class DeepspeedOneRank(Note):
    """DeepSpeed's launcher asked how many cards there are, and found one."""

    says = "deepspeed started one rank on each machine: give it --num_gpus, as many as a real one has"


class AllWorkersRan(Note):
    """All of `mp.spawn`'s workers ran, since they wait for each other."""

    workers: int
    says = "mp.spawn's {workers} workers share a queue or a lock, so all of them ran"


class DataParallelAlone(Note):
    """`DataParallel` ran on one card."""

    says = "DataParallel found one card, so it took the whole batch: device.count gives it more"


class OtherArchitecture(Note):
    """`workload=transformers` measured the causal language model of a config that describes more."""

    named: str
    built: str
    says = "the config is for {named}, and {built} was measured: parts that only the first has are not counted"


class WeightsUntraced(Note):
    """On the CPU, the trace lacks weights that were mapped from their file."""

    says = "live memory leaves out the weights, which transformers loaded outside the CPU's trace"


class Lossy(Note):
    """Our runtime rounded its KV or its weights."""

    keys: str
    says = "lossy: {keys} can change the model's answers"


class EvenExperts(Note):
    """With shapes only, our runtime gives each expert as many tokens."""

    experts: int
    on_card: int
    uneven_bytes: int
    says = (
        "with shapes only, routing is even: each of a layer's {experts} experts, {on_card} of them on the card, gets "
        "as many tokens. A real router has favourites, which changes the copies and the time, and can add "
        "{uneven_bytes:bytes}"
    )


class Unpinned(Note):
    """The host would not pin all that our runtime offloads."""

    size_bytes: int
    says = (
        "this host refused to pin {size_bytes:bytes} of the offloaded memory, as WSL2 and some kernels do. Its copies "
        "are slower and do not overlap compute; memory on the card is the same"
    )


class WithoutKernels(Note):
    """Our runtime used plain PyTorch in place of its Triton kernels, and so no graphs."""

    failed_check: bool

    def sentence(self) -> str:
        why = "Triton's kernels failed their check, as the log says" if self.failed_check else "numbers are real"
        return (
            f"{why}, so the runtime uses plain PyTorch, and no graphs. That takes more time than the kernels would, "
            "and more memory where numbers are rounded"
        )


class TimingStopped(Note):
    """The measured pass fitted, and a later pass that was only timed did not."""

    number: int
    says = (
        "the job fitted, but pass {number} ran out of memory when it was repeated for timing in the same process, so "
        "timing stopped there"
    )

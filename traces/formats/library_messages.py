"""Reads the figures in the messages of programs other than PyTorch. programs.py has their wordings."""

from __future__ import annotations

from ...devices.units import GIB, format_bytes
from ..oom_record import OomRecord, oom_record
from .log_text import Message, bytes_of, pattern, size_in

_CONTEXT_BYTES = GIB  # the most that a server's own context and kernels take
_START_LENGTH = 60_000  # squeezed characters in which a program has logged its figures before it fails
_PINNING = (
    r"\.pinmemory\(|in pinmemory|cuda host (alloc|register)|cuda malloc host|cu mem host alloc|host allocator"
    r"|pinned (host )?memory resource|bytes on host|\.(empty|zeros|ones|full|tensor|rand)\w*\(.*pinmemory=(?!false)"
)
_LIBRARIES = {"nccl": "NCCL", "cublas": "cuBLAS", "cudnn": "cuDNN", "cusolver": "cuSOLVER", "cusparse": "cuSPARSE"}
_LIBRARIES |= {"cufft": "cuFFT", "triton": "Triton", "badalloc": "RMM", "hiperror": "HIP"}
_LLAMA_BUFFERS = {"model": "the weights", "": "the weights", "kv": "the KV cache", "compute": "compute buffers"}


def request(message: Message) -> OomRecord:
    return oom_record(
        {"requested_bytes": size_in(message.text[:200], "(?:failed to|tried to|trying to|cannot) allocate #")}
    )


def rmm_pool(message: Message) -> OomRecord:
    text = message.text[:300]
    requested = size_in(text, "failed to allocate #")
    most = size_in(text, r"size = [\d.]+ [a-z]+, #")
    oom = oom_record({"requested_bytes": requested, "cap_bytes": most})
    if requested is None or most is None:
        oom["cause"] = "RMM's pool reached its maximum size"
        oom["caveats"] = ["RMM says the same when a pool without a maximum has filled the card"]
    elif requested > most:
        oom["cause"] = "the request alone is larger than the maximum size of RMM's pool"
    else:
        oom["verdict"] = "unknown"
        oom["cause"] = (
            "RMM's pool is at its limit. The message does not say how much is live, so it cannot tell capacity "
            "from fragmentation"
        )
    return oom


def cupy(message: Message, *, past_limit: bool) -> OomRecord | None:
    text = message.text[:150]
    requested = size_in(text, r"^out of memory (?:allocating|to allocate) # \(")
    held, limit = size_in(text, "allocated so far #"), size_in(text, "limit set to #")
    if requested is None:
        return None
    if held is None and (with_request := size_in(text, r"\(total #")):
        held = max(with_request - requested, 0)
    cause = f"CuPy asked for {format_bytes(requested)} with {format_bytes(held or 0)} held in its pool"
    oom = oom_record({"requested_bytes": requested, "reserved_bytes": held, "cap_bytes": limit})
    if past_limit != bool(limit and (held or 0) + requested > limit):
        return None
    if limit and past_limit:
        return oom | {"cause": f"{cause}, which passes the pool's limit of {format_bytes(limit)}"}
    return oom | {"cause": f"{cause}. The message gives neither the card's size nor how much is live"}


def vllm_startup(message: Message) -> OomRecord | None:
    text = message.text
    figures = r"^free memory on device [a-z\d]{0,8} \((\d{1,6}(?:\.\d{1,20})?) / # \) on startup is less"
    if not (match := pattern(figures).search(text)):
        return None
    free, total = bytes_of(match[1] + "gib"), bytes_of(match[2])
    if free >= total:
        return None
    taken = total - free
    wanted = size_in(text[:200], r"utilization \([\d.]+, #")
    oom = oom_record({"requested_bytes": wanted, "free_bytes": free, "total_bytes": total})
    if taken > _CONTEXT_BYTES:
        oom.update({"verdict": "others", "others_bytes": taken})
        oom["cause"] = f"{format_bytes(taken)} of {format_bytes(total)} was taken before vLLM's engine started"
    else:
        oom["verdict"] = "capacity"
        oom["cause"] = f"vLLM's share of the card leaves no room for the {format_bytes(taken)} that was in use at start"
    return oom


def vllm_cache(message: Message) -> OomRecord:
    longest = pattern(r"(?:maximum model length is|stored in kv cache \() (\d{1,9})").search(message.text[:300])
    return {"remarks": [f"the cache has room for {int(longest[1]):,} tokens"]} if longest else {}


def sglang_weights(message: Message) -> OomRecord:
    """SGLang writes GB for GiB."""
    loaded = r"avail mem = (\d{1,6}\.\d\d) gb, mem usage = (\d{1,6}\.\d\d) gb"
    if not (found := pattern(loaded).findall(message.before(_START_LENGTH))):
        return {}
    left, weights = (format_bytes(bytes_of(f"{size}gib")) for size in found[-1])
    return {"remarks": [f"the weights took {weights}, and left {left} of the card"]}


def llama_cpp(message: Message) -> OomRecord | None:
    """It logs what is free as it starts, and each buffer that it then takes."""
    if not (match := pattern(r"allocating # on device (\d{1,2}) cuda malloc failed").search(message.text[:150])):
        return None
    requested, card = bytes_of(match[1]), f"(?:cuda|rocm){match[2]}"
    before, free = message.before(_START_LENGTH), None
    if starts := list(pattern(rf"using device {card} \(.{{0,100}}? \) - # free").finditer(before)):
        before, free = before[starts[-1].end() :], bytes_of(starts[-1][1])
    taken = pattern(rf"{card} (model|kv|compute|) buffer size = #").findall(before)
    held = {_LLAMA_BUFFERS[name]: bytes_of(size) for name, size in taken}
    purpose = pattern("kv(?=cache)|compute(?=(pp)? buffers)|(?<=loading)model").search(message.text[:400])
    cause = f"llama.cpp asked for {format_bytes(requested)}" + (f" for {_LLAMA_BUFFERS[purpose[0]]}" if purpose else "")
    if held:
        cause += ", beside " + " and ".join(f"{format_bytes(size)} for {name}" for name, size in held.items())
    oom = oom_record({"requested_bytes": requested, "live_bytes": sum(held.values()) or None, "card_bytes": free})
    if free is None:
        return oom | {"cause": f"{cause}. The log does not say what the card had free"}
    oom["cause"] = f"{cause}, on a card that had {format_bytes(free)} free"
    if sum(held.values()) + requested > free - _CONTEXT_BYTES:
        oom["verdict"] = "capacity"
    return oom


def host_share_in_use(message: Message) -> OomRecord:
    """DeepSpeed logs it."""
    in_use = r"cpu virtual memory used = [\d.]{1,20} gb, percent = (\d{1,3})"
    shares = pattern(in_use).findall(message.before(_START_LENGTH))
    return {"remarks": [f"the host's RAM was {shares[-1]}% full when it was last logged"]} if shares else {}


def while_pinning(message: Message) -> OomRecord | None:
    return {} if pattern(_PINNING).search(message.last_frame + message.text[:100]) else None


def outside_pytorch(message: Message) -> OomRecord:
    around = message.last_frame[-150:] + message.text[:30]
    library = next((name for word, name in _LIBRARIES.items() if word in around), "CUDA or a library")
    oom = request(message) | ({"backend": "HIP"} if library == "HIP" else {})
    if _is_pytorchs(message):
        cause = f"{library} ran out outside PyTorch's allocator, and the message does not say what holds the card"
        return oom_record({**oom, "cause": cause})
    who = library if library in _LIBRARIES.values() or "cuda" in around else "a program"
    return oom_record({**oom, "obstacle": "no torch", "cause": f"{who} ran out, and the message gives no figures"})


def _is_pytorchs(message: Message) -> bool:
    """By its name in the log, or by its own way to word an error of CUDA's or of a library's."""
    own_words = "runtime error (cuda error|hip error|cudnn error|cufft error|cusolver error|nccl error)"
    return "torch" in message.before(_START_LENGTH) + message.text or bool(
        pattern(own_words).search(message.before(120) + message.text[:30])
    )

"""The contract, on the allocator of this process."""

import pytest
import rig

from alloclab.allocators import AllocatorError
from alloclab.probe.values.stream_check import StreamRace
from alloclab.trials.contract.rules import RULES, Subject, share_with_a_stream

allocator = rig.allocator
subject = Subject(allocator, rig.BUDGET_BYTES, rig.gpu)
NO_STREAM_CHECK = "the stream check runs on the virtual GPU"


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.exercise.__name__.strip("_"))
def test_rule(rule):
    if rule.needs_virtual_gpu and not rig.gpu:
        pytest.skip(NO_STREAM_CHECK)
    rule.check(subject)


@pytest.mark.skipif(not rig.gpu, reason=NO_STREAM_CHECK)
def test_a_shared_tensor_races_without_record_stream():
    with pytest.raises(StreamRace):
        share_with_a_stream(subject, record=False)


def test_another_allocator_cannot_take_over_or_pass_for_active():
    other = rig.BACKENDS["expandable" if allocator.name == "caching" else "caching"]()
    with pytest.raises(AllocatorError, match="CUDA has already started"):
        other.start(allocator.device, rig.BUDGET_BYTES)
    with pytest.raises(AllocatorError, match="not the active allocator"):
        other._prove_active()

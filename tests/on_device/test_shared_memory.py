"""No two live blocks share a byte, through any mapping: each is filled with its own mark, which must survive."""

import ctypes
import random

import pytest
import rig
import torch

from alloclab.devices.units import MIB


def any_size(rng):
    return rng.choice([rng.randrange(1, MIB), rng.randrange(MIB, 12 * MIB), rng.randrange(1, 9) * 2 * MIB])


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


class Job:
    step = 256  # between marks: no two blocks can share less

    def __init__(self, seed):
        self.rng, self.blocks, self.graphs, self.verdicts = random.Random(seed), [], [], []
        self.streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(3))]

    def allocate(self, size=None):
        stream, mark = self.rng.choice(self.streams), self.rng.randrange(1, 255)
        with torch.cuda.stream(stream):
            block = take(size or any_size(self.rng))
            block[:: self.step].fill_(mark)
        self.blocks.append((block, mark, stream))

    def check(self, block, mark, stream):
        """Sometimes on another stream, which is then still reading when the block is freed."""
        reader = self.rng.choice([stream, stream, *self.streams])
        reader.wait_stream(stream)
        with torch.cuda.stream(reader):
            block.record_stream(reader)
            self.verdicts.append((block[:: self.step] == mark).all())

    def free(self):
        self.check(*self.blocks.pop(self.rng.randrange(len(self.blocks))))

    def capture(self):
        graph, sizes = torch.cuda.CUDAGraph(), [any_size(self.rng) for _ in range(3)]
        doomed = self.blocks.pop()
        with torch.cuda.stream(doomed[2] if doomed[2] != self.streams[0] else self.streams[1]):
            graph.capture_begin()
            scratch = [take(size).fill_(255) for size in sizes]
            del doomed
            graph.capture_end()
        self.graphs = [*self.graphs[-2:], (graph, [(each.data_ptr(), each.nbytes) for each in scratch])]

    def replay(self):
        """The virtual GPU replays nothing, so there the graph's scratch is written by hand."""
        for graph, scratch in self.graphs:
            graph.replay()
            for address, size in scratch if rig.gpu else ():
                ctypes.memset(address, 255, size)

    def run(self, steps):
        for step in range(steps):
            if step % 97 == 50:
                self.capture()
            elif step % 131 == 130:
                torch.cuda.empty_cache()
            elif step % 23 == 22:
                self.replay()
            elif step % 61 == 60:  # more than any one gap
                self.allocate(self.rng.randrange(20 * MIB, 60 * MIB))
            elif len(self.blocks) > self.rng.randrange(4, 40):
                self.free()
            else:
                self.allocate()
        while self.blocks:
            self.free()
        torch.cuda.synchronize()


def test_a_view_is_the_memory_of_the_blocks_that_were_there():
    with rig.computing():
        blocks = [take(64 * MIB).fill_(index + 1) for index in range(12)]
        addresses = [block.data_ptr() for block in blocks]
        del blocks[::2]
        reserved_bytes, large = torch.cuda.memory_reserved(), take(300 * MIB)
        assert torch.cuda.memory_reserved() == reserved_bytes
        assert not any(0 <= large.data_ptr() - address < 64 * MIB for address in addresses)
        assert len({1, 3, 5, 7, 9, 11} & set(large[::MIB].tolist())) >= 3
        large.fill_(99)
        assert [(block == mark).all().item() for block, mark in zip(blocks, range(2, 13, 2), strict=True)] == [True] * 6


@pytest.mark.parametrize("seed", range(2 if rig.gpu else 8))
def test_every_block_keeps_its_mark(seed):
    with rig.computing():
        job = Job(seed)
        job.run(500 if rig.gpu else 5000)
        assert len(job.verdicts) > 200 and all(verdict.item() for verdict in job.verdicts)


@pytest.mark.skipif(not rig.gpu, reason="the stream check runs on the virtual GPU")
def test_no_stream_uses_memory_before_the_last_one_is_done_with_it():
    job = Job(9)
    job.step = 1
    job.capture = job.replay = job.allocate  # the check would take a capture's kernels to run at once
    with rig.stream_check():
        job.run(600)

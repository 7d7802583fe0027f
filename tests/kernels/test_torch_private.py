"""Each private name of torch still means what we take it to mean."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dynquant_hf.kernels import torch_private as private


def test_the_switches_follow_their_modes():
    for switch, mode in [
        (private.autocasting, torch.autocast("cpu")),
        (private.dispatch_modes, FlopCounterMode(display=False)),
    ]:
        assert not switch()
        with mode:
            assert switch()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_and_transforms_show():
    seen = []

    def look(x):
        seen.append((bool(private.tracing()), private.transforming(), private.has_storage(x)))
        return x + 1

    look(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    torch.vmap(look)(torch.ones(2))
    assert seen == [(False, False, True), (True, False, True), (False, True, False)]


def test_memory_is_shared_without_a_view():
    x = torch.zeros(6)
    reshaped = private.unsafe_view(x, (2, 3))
    assert reshaped.data_ptr() == x.data_ptr() and reshaped._base is None
    storage = private.storage_at(x.data_ptr(), x.device, x.nbytes)
    assert (storage.data_ptr(), storage.nbytes()) == (x.data_ptr(), x.nbytes)


def test_a_backward_pass_shows_whether_it_keeps_the_graph():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.keeping_graph()))
    for keeps in (True, False):
        x.square().backward(retain_graph=keeps)
    assert seen == [True, False]


def test_a_change_in_place_raises_the_version():
    before = private.version_of(x := torch.ones(1))
    assert private.version_of(x.detach().add_(1)) == private.version_of(x) > before


def test_bfloat16_instructions_come_with_avx512():
    found = private.has_avx512_bfloat16()
    assert found is False or (found is True and torch.backends.cpu.get_cpu_capability() == "AVX512")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        assert private.raw_stream(0) == stream.cuda_stream

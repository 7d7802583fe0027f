import pytest
import torch

from dynquant_hf.checkpoint import transfer
from tests.models import load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_a_tensor_arrives_as_torch_would_send_it(monkeypatch, stored, dtype):
    monkeypatch.setattr(transfer, "_SLAB_BYTES", 1024)
    whole = (9 * torch.randn(2, 70, 91, generator=torch.Generator().manual_seed(0))).to(stored)
    for weight in (whole, whole[1], whole.mT, whole[0, 0, 0], whole[:0]):
        found, wanted = transfer.moved(weight, GPU, dtype), weight.to(GPU, dtype)
        assert (found.dtype, found.device) == (wanted.dtype, wanted.device)
        assert torch.equal(found.float(), wanted.float())


def test_a_busy_gpu_does_not_make_it_pin_more(monkeypatch):
    monkeypatch.setattr(transfer, "_SLAB_BYTES", 2**12)
    weight, buffers, empty = torch.arange(2**16, dtype=torch.int32), set(), torch.empty
    transfer.moved(weight, GPU)  # a first allocation would itself wait for the GPU

    def noting(*args, **kwargs):
        buffers.add((buffer := empty(*args, **kwargs)).data_ptr())
        return buffer

    monkeypatch.setattr(torch, "empty", noting)
    torch.cuda._sleep(10**8)
    assert torch.equal(transfer.moved(weight, GPU).cpu(), weight)
    assert 2 <= len(buffers) <= 3


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float16, {}), (torch.float32, {"calibration": None}), (torch.float32, {"portable": True})],
)
def test_a_load_gives_the_same_model_through_slabs(checkpoint, monkeypatch, family, dtype, options):
    wanted = load(checkpoint(family), options=options, dtype=dtype, device_map="cuda").state_dict()
    monkeypatch.setattr(transfer, "_SLAB_BYTES", 2**14)
    found = load(checkpoint(family), options=options, dtype=dtype, device_map="cuda").state_dict()
    assert found.keys() == wanted.keys() and all(torch.equal(found[key], wanted[key]) for key in wanted)

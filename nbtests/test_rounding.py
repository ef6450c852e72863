import json

import pytest
import torch
from safetensors.torch import load_file

from helpers.backends.checkpoints import rounded_checkpoint, write_rounded
from helpers.errors import CourseError
from helpers.mini import rounding


def read_awq(packed):
    """The format, spelled out on hex digits: from the right they hold columns 0 2 4 6 1 3 5 7."""
    rows = [[f"{word & 0xFFFFFFFF:08x}"[::-1] for word in row] for row in packed.tolist()]
    return torch.tensor([[int(word[slot], 16) for word in row for slot in (0, 4, 1, 5, 2, 6, 3, 7)] for row in rows])


def test_a_known_word():
    assert rounding.pack_awq(torch.arange(8)[None]).item() == 0x75316420


@pytest.mark.parametrize("seed", range(5))
def test_packing_is_exact(seed):
    codes = torch.randint(16, (seed + 1, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    packed = rounding.pack_awq(codes)
    assert packed.dtype == torch.int32
    assert read_awq(packed).tolist() == rounding.unpack_awq(packed).tolist() == codes.tolist()


@pytest.mark.parametrize("change", [lambda w: w, lambda w: w.abs() + 3, lambda w: w * 0, lambda w: w**5])
def test_rounding_errs_by_about_half_a_step_at_most(change):
    weight = change(torch.randn(6, 256, generator=torch.Generator().manual_seed(0)))
    codes, scales, zeros = rounding.round_to_groups(weight)
    error = (rounding.restore_groups(codes, scales, zeros) - weight).abs().view(6, 2, 128).amax(-1)
    assert (error <= 0.51 * scales).all()
    assert codes.max() <= 15 and zeros.max() <= 15


@pytest.mark.parametrize(("file_format", "tolerance"), [("awq", 0.12), ("fp8", 0.04)])
def test_checkpoints_read_back_by_the_published_layout(tiny, file_format, tolerance):
    folder, name = rounded_checkpoint(tiny.folder, file_format), "model.layers.1.mlp.down_proj"
    original = load_file(tiny.folder / "model-1.safetensors")[f"{name}.weight"].float()
    stored = {key.removeprefix(f"{name}."): value for key, value in load_file(folder / "model-1.safetensors").items()}
    if file_format == "awq":
        zeros, scales = read_awq(stored["qzeros"]).repeat_interleave(128, 0), stored["scales"].repeat_interleave(128, 0)
        restored = ((read_awq(stored["qweight"]) - zeros) * scales).T
    else:
        restored = stored["weight"].float() * torch.kron(stored["weight_scale_inv"], torch.ones(128, 128))
    assert 0 < (restored - original).norm() / original.norm() < tolerance
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == file_format


def test_a_width_that_does_not_divide_is_refused(save_model, tmp_path):
    with pytest.raises(CourseError, match="multiples of 128"):
        write_rounded(save_model("llama")[1], tmp_path, "awq")

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engines.adapters.registry import Spec
from engines.adapters.sizes import Sizes
from engines.checkpoints import rounded_checkpoint
from engines.mini.cpu.runner import weights_of
from engines.mini.weights import load_decoder
from engines.protocol import Request
from helpers.measure.roofline import ceiling
from helpers.measure.workloads import Workload

FP32 = Spec.parse("hf+fp32")


def size_of(module):
    return sum(weight.nbytes for weight in module.parameters())


@pytest.mark.parametrize("tied", [True, False])
def test_sizes_match_the_loaded_model(save_model, tied):
    model, folder = save_model("qwen2", tie_word_embeddings=tied)
    sizes = Sizes.of(Spec.parse("hf+fp32"), folder, "cpu")
    cache = model(torch.tensor([[1]])).cache
    assert sizes.weights == sum(weight.nbytes for weight in model.parameters())
    assert sizes.read_per_step == sizes.weights - (0 if tied else model.model.embed_tokens.weight.nbytes)
    assert sizes.kv_per_token == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("mixtral", {"num_local_experts": 8}),
        ("qwen2_moe", {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32}),
        ("granitemoe", {"num_local_experts": 8}),
    ],
)
def test_a_step_reads_only_the_experts_that_its_tokens_pick(save_model, layout, settings, fused):
    model, folder = save_model(layout, num_experts_per_tok=2, tie_word_embeddings=False, **settings)
    if fused:
        save_file(dict(model.state_dict()), folder / "model.safetensors")
    sizes = Sizes.of(FP32, folder, "cpu")
    experts = sum(weight.nbytes for weight in model.parameters() if weight.dim() == 3)
    dense = size_of(model) - experts - size_of(model.get_input_embeddings())
    assert experts and (sizes.weights, sizes.read_per_step) == (size_of(model), dense + experts / 4)

    draw = random.Random(0)
    for batch in (1, 3, 16):
        picked = [len({expert for _ in range(batch) for expert in draw.sample(range(8), 2)}) for _ in range(2000)]
        read = dense + experts * sum(picked) / len(picked) / 8
        workload = Workload("w", "custom", [Request([0] * 9, 2)] * batch, batch)
        assert ceiling(workload, sizes, 1e9) == pytest.approx(
            batch * 1e9 / (read + batch * 10 * sizes.kv_per_token), 0.01
        )


@pytest.mark.parametrize(("width", "group", "ready"), [(128, 128, False), (192, 64, False), (128, 64, True)])
def test_four_bit_sizes_count_the_real_groups(save_model, width, group, ready):
    model, folder = save_model("llama", hidden_size=width, intermediate_size=256, num_attention_heads=2)
    rounded = rounded_checkpoint(folder, "awq", group)
    tensors = load_file(rounded / "model.safetensors")
    codes = sum(tensor.nbytes for name, tensor in tensors.items() if name.endswith(".qweight"))
    groups = sum(tensor.numel() for name, tensor in tensors.items() if name.endswith(".scales"))
    norms = sum(tensor.numel() for name, tensor in tensors.items() if "norm" in name)
    sizes = Sizes.of(Spec.parse("mini+bf16+int4"), rounded if ready else folder, "cpu")
    assert sizes.read_per_step == codes + 4 * groups + 2 * norms + model.lm_head.weight.numel()


def test_a_vision_tower_is_held_but_not_read(tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=shape | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 8},
        vision_config=shape | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    sizes = Sizes.of(FP32, tmp_path, "cpu")
    assert (sizes.weights, sizes.read_per_step) == (size_of(model), size_of(model.model.language_model))
    assert sizes.kv_per_token == 2 * 2 * 8 * 4


@pytest.mark.parametrize("layout", ["gpt2", "gpt_neox", "bloom", "mamba"])
def test_other_families_hold_what_transformers_holds(tmp_path, layout):
    heads = {} if layout == "mamba" else {"num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(layout, vocab_size=300, hidden_size=32, num_hidden_layers=2, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    assert Sizes.of(FP32, tmp_path, "cpu").weights == size_of(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mini_on_a_cpu_reads_its_matrices_at_the_checkpoints_width(save_model, dtype):
    model, folder = save_model("llama", vocab_size=320, hidden_size=64, intermediate_size=64, num_attention_heads=4)
    model.to(dtype).save_pretrained(folder)
    held = weights_of(load_decoder(folder))
    assert Sizes.of(Spec.parse("mini"), folder, "cpu").read_per_step == held.tiles.nbytes + held.norms.nbytes

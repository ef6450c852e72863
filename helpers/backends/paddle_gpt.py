"""GPT-2 in Paddle, whole or one rank's slice of it. Prefill, the KV cache and the greedy loop export as one graph.

Shapes: B prompts, T new tokens, S cached ones, W width, H heads on this rank, D head size.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn
from paddle.static import InputSpec

from helpers.mini.weights import Checkpoint


def all_reduce(partial: Tensor) -> Tensor:
    """The sum over all ranks. The public `paddle.distributed.all_reduce` returns nothing, and is lost on export."""
    return paddle._C_ops.all_reduce(partial, 0, int(paddle.distributed.ReduceOp.SUM))


class Block(nn.Layer):
    def __init__(
        self, read: Callable[..., Tensor], heads: int, eps: float, combine: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.heads, self.eps, self.combine = heads, eps, combine
        self.gain_1, self.shift_1 = read("ln_1.weight"), read("ln_1.bias")
        self.gain_2, self.shift_2 = read("ln_2.weight"), read("ln_2.bias")
        # Matrices are [in, out]. The first of each pair is cut by outputs, and the second by inputs.
        self.qkv, self.qkv_bias = read("attn.c_attn.weight", -1, parts=3), read("attn.c_attn.bias", -1, parts=3)
        self.out, self.out_bias = read("attn.c_proj.weight", 0), read("attn.c_proj.bias")
        self.up, self.up_bias = read("mlp.c_fc.weight", -1), read("mlp.c_fc.bias", -1)
        self.down, self.down_bias = read("mlp.c_proj.weight", 0), read("mlp.c_proj.bias")
        self.inner, self.width = self.out.shape

    def forward(self, x: Tensor, hidden: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.inner // self.heads
        qkv = F.layer_norm(x, [self.width], self.gain_1, self.shift_1, self.eps) @ self.qkv + self.qkv_bias
        q, k, v = qkv.reshape([0, 0, 3 * self.heads, size]).transpose([0, 2, 1, 3]).split(3, axis=1)  # [B, H, T, D]
        keys, values = paddle.concat([keys, k], axis=2), paddle.concat([values, v], axis=2)
        weights = F.softmax(paddle.matmul(q * size**-0.5, keys, transpose_y=True) + hidden)
        mixed = (weights @ values).transpose([0, 2, 1, 3]).reshape([0, 0, self.inner])
        x = x + self.combine(mixed @ self.out) + self.out_bias
        wide = F.layer_norm(x, [self.width], self.gain_2, self.shift_2, self.eps) @ self.up + self.up_bias
        return x + self.combine(F.gelu(wide, approximate=True) @ self.down) + self.down_bias, keys, values


class Gpt(nn.Layer):
    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1, combine: Any = all_reduce) -> None:
        super().__init__()
        config, checkpoint = json.loads((folder / "config.json").read_text()), Checkpoint(folder, "cpu")
        root = "transformer." if "transformer.wte.weight" in checkpoint.file_of else ""

        def reader(prefix: str) -> Callable[..., Tensor]:
            def read(name: str, axis: int | None = None, parts: int = 1) -> Tensor:
                weight = checkpoint.read(root + prefix + name)
                if axis is not None:  # Q, K and V lie side by side, and a rank needs its share of each
                    weight = weight.unflatten(axis, (parts, ranks, -1))
                    weight = weight[:, rank].flatten(0, 1) if axis == 0 else weight[..., rank, :].flatten(-2)
                return paddle.nn.Parameter(paddle.to_tensor(weight.contiguous().numpy()), requires_grad=False)

            return read

        self.heads, self.eps, read = config["n_head"] // ranks, config["layer_norm_epsilon"], reader("")
        self.head_size = config["n_embd"] // config["n_head"]
        self.words, self.places = read("wte.weight"), read("wpe.weight")
        self.gain, self.shift = read("ln_f.weight"), read("ln_f.bias")
        combine = combine if ranks > 1 else lambda whole: whole
        self.blocks = nn.LayerList(
            [Block(reader(f"h.{index}."), self.heads, self.eps, combine) for index in range(config["n_layer"])]
        )

    def step(self, tokens: Tensor, real: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`real` [B, S + T] is 1 for a token and 0 for padding. Returns the next logits and the longer cache."""
        places, count = real.cumsum(axis=1), paddle.shape(tokens)[1]  # real tokens count from 1
        own = places[:, -count:]
        visible = (places.unsqueeze(1) <= own.unsqueeze(2)).astype("int64") * real.unsqueeze(1)  # [B, T, S + T]
        hidden = (visible.unsqueeze(1).astype("float32") - 1) * 1e9
        x = F.embedding(tokens, self.words) + F.embedding((own - 1).clip(min=0), self.places)
        grown = []
        for index, block in enumerate(self.blocks):
            x, keys, values = block(x, hidden, cache[2 * index], cache[2 * index + 1])
            grown += [keys, values]
        last = F.layer_norm(x[:, -1], self.gain.shape, self.gain, self.shift, self.eps)
        return paddle.matmul(last, self.words, transpose_y=True), grown

    def forward(self, tokens: Tensor, real: Tensor, steps: Tensor, cache: list[Tensor]) -> list[Tensor]:
        """A greedy reply [B, steps], the logits that chose its last token, and the cache to carry on from."""
        logits, cache = self.step(tokens, real, cache)  # prefill
        reply = logits.argmax(axis=-1, keepdim=True)
        while paddle.shape(reply)[1] < steps:  # exported as a loop, since `steps` is a tensor
            real = paddle.concat([real, paddle.ones_like(real[:, :1])], axis=1)
            logits, cache = self.step(reply[:, -1:], real, cache)
            reply = paddle.concat([reply, logits.argmax(axis=-1, keepdim=True)], axis=1)
        return [reply, logits, *cache]

    def input_specs(self) -> list[Any]:
        """-1 is a size that is left open."""
        shape = [-1, self.heads, -1, self.head_size]
        cache = [InputSpec(shape, "float32", f"cache_{index}") for index in range(2 * len(self.blocks))]
        tokens, real = (InputSpec([-1, -1], "int64", name) for name in ("tokens", "real"))
        return [tokens, real, InputSpec([1], "int64", "steps"), cache]

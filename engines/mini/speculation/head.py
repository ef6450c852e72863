"""A recurrent draft head, after ReDrafter. It borrows the target's embedding and output matrices."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from engines.mini.cpu.layers import cpu_linear
from engines.mini.errors import UnsupportedModel
from engines.mini.weights import Checkpoint


class DraftHead(nn.Module):
    """Its state starts as the target's last hidden state, and imitates the next one, given the token in between.

    It scores only the tokens in `vocabulary`: the whole output matrix would cost a fifth of a small model's step.
    """

    vocabulary: Tensor
    embedding: Tensor
    output: Tensor

    def __init__(self, target: Path, vocabulary: Tensor, ffn: int = 704) -> None:
        super().__init__()
        checkpoint = Checkpoint(target, "cpu", torch.float32)
        embedding = checkpoint.stored("model.embed_tokens.weight")
        output = checkpoint.stored("lm_head.weight") if "lm_head.weight" in checkpoint.file_of else embedding
        gain, width = checkpoint.read("model.norm.weight"), embedding.shape[1]
        self.register_buffer("vocabulary", vocabulary)
        self.register_buffer("target_mark", gain * embedding[0])  # tells the model it was trained for from others
        self.register_buffer("embedding", embedding, persistent=False)
        self.register_buffer("output", output[vocabulary] * gain, persistent=False)  # [draft vocabulary, W]
        self.mix = nn.Linear(2 * width, width)
        self.gate_up, self.down = nn.Linear(width, 2 * ffn), nn.Linear(ffn, width)

    def forward(self, state: Tensor, tokens: Tensor) -> Tensor:
        """The next state [..., W], from the last one and the tokens [...] that followed it."""
        x = self.mix(torch.cat([unit(state), unit(self.embedding[tokens])], dim=-1))
        gate, up = self.gate_up(unit(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)

    def logits(self, state: Tensor) -> Tensor:
        return self.score(unit(state))

    def score(self, x: Tensor) -> Tensor:
        return F.linear(x, self.output)

    def tune_for_cpu(self) -> None:
        """Swap each matmul for a 16-bit one that suits a few rows. It cannot be trained or saved afterwards."""
        for name in ("mix", "gate_up", "down"):
            layer = getattr(self, name)
            setattr(self, name, cpu_linear(layer.weight.half(), layer.bias))
        vars(self)["score"] = cpu_linear(self.output.half())

    def save(self, path: Path) -> None:
        stored = {
            name: value.half() if value.is_floating_point() else value for name, value in self.state_dict().items()
        }
        save_file(stored, partial := path.with_suffix(".partial"))
        partial.replace(path)


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-5)


def load_head(path: Path, target: Path) -> DraftHead:
    try:
        stored = load_file(path)
        vocabulary, mark, ffn = stored["vocabulary"], stored["target_mark"], stored["down.weight"].shape[1]
    except (OSError, SafetensorError, KeyError) as error:
        raise UnsupportedModel(f"{path} is not a draft head: make one with `tps train`.") from error
    expected = DraftHead(target, vocabulary[:0], ffn=1).get_buffer("target_mark").half()
    if not torch.equal(mark, expected):
        raise UnsupportedModel(
            f"{path.name} was trained for another model: run `tps train` for this one and set TPS_HEAD, or use +ngram."
        )
    head = DraftHead(target, vocabulary, ffn)
    head.load_state_dict(stored)
    return head.requires_grad_(False)

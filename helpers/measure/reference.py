"""What the check compares an engine with: Hugging Face's model in fp32, with the weights that the engine runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engines.adapters.hf import load_hf_model
from engines.adapters.registry import Spec
from engines.adapters.sizes import Sizes
from engines.errors import CourseError
from engines.machine import DTYPES, default_device, free_memory
from engines.mini.rounding import dequantize, from_awq, round_rows, round_rows_to_fp8
from engines.mini.weights import Checkpoint
from engines.protocol import TOP_LOGPROBS, Details

FP32_ERROR = 0.001  # stands in for the rounding error of fp32, which the reference cannot measure on itself


def reference_device(folder: Path) -> str:
    needed = 1.2 * Sizes.of(Spec.parse("hf+fp32"), folder, "cpu").weights
    for device in (default_device(), "cpu"):
        if needed < free_memory(device):
            return device
    raise CourseError(f"Checking this model in fp32 needs {needed / 1e9:.0f} GB of memory: choose a smaller model.")


class Reference:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = load_hf_model(folder, reference_device(folder), torch.float32).requires_grad_(False)
        self.rounded_as: tuple[Any, ...] = ("", False, False)

    @torch.inference_mode()
    def logprobs(self, prompt: list[int], reply: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """[len(reply), vocabulary], at each token of the reply. A narrower `dtype` imitates that type's rounding."""
        tokens = torch.tensor([prompt + reply[:-1]], device=self.model.device)
        with self._rounding_to(dtype):
            logits = self.model(tokens, logits_to_keep=len(reply), use_cache=False).logits
        return logits[0, -len(reply) :].log_softmax(-1)

    def rounding_error(self, prompt: list[int], reply: list[int], exact: Tensor, dtype: torch.dtype) -> Tensor:
        """[len(reply)]: how far rounding to `dtype` moves the log-probabilities of the likeliest tokens from `exact`.

        It depends on the model and the text, and it is the unit in which the check's margins are given.
        """
        if dtype == torch.float32:
            return torch.full_like(exact[:, 0], FP32_ERROR)
        likeliest = exact.topk(min(TOP_LOGPROBS, exact.shape[1]))
        rounded = self.logprobs(prompt, reply, dtype).gather(-1, likeliest.indices)
        errors = (rounded - likeliest.values).square().mean(-1).sqrt()
        return errors.clamp(min=errors.mean())  # one position's error may be small by luck

    @contextmanager
    def _rounding_to(self, dtype: torch.dtype) -> Iterator[None]:
        """Round the output of every module. That needs no second copy of the model, and no 16-bit hardware."""

        def rounded(module: nn.Module, inputs: Any, output: Any) -> Any:
            if not isinstance(output, Tensor) or output.dtype != torch.float32:
                return output
            return output.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()

        with ExitStack() as undo:
            if dtype != torch.float32:
                for module in self.model.modules():
                    undo.enter_context(module.register_forward_hook(rounded))
                # TF32 holds 16-bit values exactly, and lets a GPU use its tensor cores.
                undo.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", torch.backends.cuda.matmul.allow_tf32)
                torch.backends.cuda.matmul.allow_tf32 = True
            yield

    def round_like(self, details: Details) -> None:
        """Replace the weights with a quantized engine's, dequantized. There is no way back to the original ones."""
        wanted = (details.rounded_folder, details.int8_rows and details.dtype, details.fp8_rows)
        if wanted == self.rounded_as:
            return
        checkpoint = Checkpoint(Path(details.rounded_folder or self.folder), self.model.device)
        _, head = checkpoint.embedding_and_head(self.model.config.tie_word_embeddings)
        self.model.lm_head.weight = nn.Parameter(head.clone(), requires_grad=False)  # only the head gets rounded
        for name, weight in self.model.named_parameters():
            stem = name.removesuffix("weight")
            if stem + "qweight" in checkpoint.file_of:
                parts = (checkpoint.stored(stem + part) for part in ("qweight", "scales", "qzeros"))
                weight.copy_(dequantize(*from_awq(*parts)))
                continue
            if name.endswith(("_proj.weight", "norm.weight", "bias")):
                weight.copy_(checkpoint.read(name))
            if stem + "weight_scale_inv" in checkpoint.file_of:  # fp8 has one scale for each square block
                scales = checkpoint.read(stem + "weight_scale_inv")
                weight *= torch.kron(scales, scales.new_ones([len(weight) // len(scales)] * 2))
            elif details.fp8_rows and name.endswith("_proj.weight"):
                values, scales = round_rows_to_fp8(weight.to(DTYPES[details.dtype]))
                weight.copy_(values.float() * scales[:, None])
            elif details.int8_rows and name.endswith(("_proj.weight", "lm_head.weight")):
                weight.copy_(dequantize(*round_rows(weight.to(DTYPES[details.dtype]))))
        self.rounded_as = wanted

"""Two laptop engines to race against, each in 8 or 4 bits. Neither is installed by default."""

import json
import logging
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines.adapters.onnx import SHORT_SPIN
from engines.adapters.registry import Spec
from engines.checkpoints import fingerprint
from engines.errors import CourseError
from engines.mini.config import Config
from engines.mini.sampling import choose
from engines.mini.weights import Checkpoint
from engines.models import load_config
from engines.paths import built_once
from engines.protocol import Capacity, Details, Job, Take

# The fastest of the block sizes and fusions that its builder offers.
BUILDER_OPTIONS = ("block_size=64", "accuracy_level=4", "prune_lm_head=true", "fuse_mlp_gate_up=true")
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}  # of llama.cpp's types of these widths, the fastest on a CPU
PREFILL_CHUNK = 512  # llama.cpp's default for `n_ubatch`


class OrtGenAi:
    """It serves one request at a time."""

    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        import onnxruntime_genai

        self.library, started = onnxruntime_genai, time.perf_counter()
        precision = str(spec.quantization)
        name = "-".join([fingerprint(folder), precision, *BUILDER_OPTIONS])
        built = built_once(f"ort-genai/{name}", lambda to: _build(folder, to, precision))
        versions = {name: version(name) for name in ("onnxruntime-genai", "onnxruntime")}
        self.details = Details(
            "fp32",
            versions,
            time.perf_counter() - started,
            ", ".join(BUILDER_OPTIONS),
            shows_logits=True,
            precision=precision,
        )
        config = self.library.Config(str(built))
        session = {"intra_op_num_threads": torch.get_num_threads()} | dict([SHORT_SPIN])
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self.model = self.library.Model(config)

    def run(self, take: Take) -> None:
        while jobs := take(1):
            job = jobs[0]
            settings = self.library.GeneratorParams(self.model)
            length = len(job.request.prompt) + job.request.max_new_tokens
            settings.set_search_options(max_length=length, past_present_share_buffer=True)
            generator = self.library.Generator(self.model, settings)
            while not job.done:
                generator.append_tokens(np.array(job.tokens[-1:] or job.request.prompt, np.int32))
                _add_token(job, generator.get_logits().ravel())

    def close(self) -> None:
        vars(self).pop("model", None)


def _add_token(job: Job, logits: np.ndarray) -> None:
    job.add(choose(torch.from_numpy(logits[None]), [job.draw_after(job.tokens)]))


def _build(folder: Path, target: Path, precision: str) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu"]
    folders = ["-i", str(folder), "-o", str(target), "-c", str(target / "scratch")]
    command = [*builder, *folders, "--extra_options", "hf_token=false", "hf_remote=false", *BUILDER_OPTIONS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])[:200]
        raise CourseError(f"ONNX Runtime GenAI cannot convert this model ({cause}): try another engine.")


class LlamaCpp:
    """It batches through llama.cpp's C API, as its server does: each request has a sequence of the KV cache."""

    def __init__(self, spec: Spec, folder: Path, capacity: Capacity) -> None:
        import llama_cpp

        self.api: Any = llama_cpp
        started = time.perf_counter()
        precision = str(spec.quantization)
        kind = GGUF_TYPES[precision]
        built = built_once(f"gguf/{fingerprint(folder)}-{kind}", lambda to: _write_gguf(folder, to, kind))
        versions = {"llama-cpp-python": version("llama-cpp-python")}
        convert_s = time.perf_counter() - started
        self.details = Details("fp32", versions, convert_s, kind, shows_logits=True, precision=precision)
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        self.api.llama_backend_init()
        self.model = self.api.llama_model_load_from_file(
            bytes(built / "model.gguf"), self.api.llama_model_default_params()
        )
        if not self.model:
            raise CourseError("llama.cpp cannot load this model: try another engine.")
        self.vocabulary = load_config(folder).vocab_size
        self.sequences = capacity.requests
        self.batch = self.api.llama_batch_init(PREFILL_CHUNK, 0, 1)
        self.context = None
        self._allocate(capacity.length)

    def _allocate(self, length: int) -> None:
        self.api.llama_free(self.context)
        settings = self.api.llama_context_default_params()
        settings.n_seq_max = self.sequences
        settings.n_ctx = self.sequences * length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = self.api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.context = self.api.llama_init_from_model(self.model, settings)
        self.length = length
        if not self.context:
            raise CourseError("llama.cpp cannot allocate its KV cache: try a smaller workload.")

    def run(self, take: Take) -> None:
        waiting: list[Job] = []
        running: dict[int, Job] = {}  # by sequence
        while (waiting := waiting + take(self.sequences - len(running) - len(waiting))) or running:
            while waiting and self._has_room(waiting[0], idle=not running):
                sequence = min(set(range(self.sequences)) - set(running))
                running[sequence] = waiting.pop(0)
                self._prefill(sequence, running[sequence])
            decoding = sorted((sequence, job) for sequence, job in running.items() if not job.done)
            if decoding:
                newest = [(job.tokens[-1], len(job.request.prompt) + len(job.tokens) - 1) for _, job in decoding]
                self._decode([(sequence, *entry, True) for (sequence, _), entry in zip(decoding, newest, strict=True)])
            for row, (_, job) in enumerate(decoding):
                _add_token(job, self._logits(row))
            running = {sequence: job for sequence, job in running.items() if not job.done}

    def _has_room(self, job: Job, idle: bool) -> bool:
        """The KV cache can grow only while nothing is running."""
        length = len(job.request.prompt) + job.request.max_new_tokens
        if idle and length > self.length:
            self._allocate(length)
        return length <= self.length

    def _prefill(self, sequence: int, job: Job) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), sequence, -1, -1)
        prompt = job.request.prompt
        rows = [(sequence, token, position, position == len(prompt) - 1) for position, token in enumerate(prompt)]
        for start in range(0, len(rows), PREFILL_CHUNK):
            self._decode(rows[start : start + PREFILL_CHUNK])
        _add_token(job, self._logits(-1))

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self.batch
        batch.n_tokens = len(rows)
        for row, (sequence, token, position, wants_logits) in enumerate(rows):
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence
            batch.token[row] = token
            batch.pos[row] = position
            batch.logits[row] = wants_logits
        if status := self.api.llama_decode(self.context, batch):
            raise CourseError(f"llama.cpp's decode step failed with status {status}: try another engine.")

    def _logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, row), [self.vocabulary])

    def close(self) -> None:
        if model := vars(self).pop("model", None):
            self.api.llama_batch_free(self.batch)
            self.api.llama_free(self.context)
            self.api.llama_model_free(model)


def _write_gguf(folder: Path, target: Path, layer_type: str) -> None:
    """The weights alone: the course's engines deal in token ids, so the file needs no tokenizer."""
    import gguf

    hf, checkpoint = load_config(folder), Checkpoint(folder, "cpu")
    rope = hf.rope_parameters
    if hf.model_type != "llama" or rope["rope_type"] != "default" or any("bias" in name for name in checkpoint.file_of):
        raise CourseError("The course converts only plain Llama models for llama.cpp: try another engine.")
    config, writer = Config.from_hf(hf), gguf.GGUFWriter(target / "model.gguf", "llama")
    sizes = {
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn,
        "head_count": config.heads,
        "head_count_kv": config.kv_heads,
        "vocab_size": config.vocabulary,
        "layer_norm_rms_eps": config.norm_eps,
        "rope_freq_base": rope["rope_theta"],
        "tokenizer_model": "none",
    } | dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), config.head_dim)
    for name, value in sizes.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in checkpoint.file_of:
        weight = checkpoint.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, as TurboMind does
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        # llama-quantize also gives the head more bits: Q8_0, or Q6_K if the width is a multiple of 256.
        matrix_type = layer_type if name.endswith("_proj.weight") else "Q8_0"
        kind = gguf.GGMLQuantizationType[matrix_type if weight.dim() == 2 and weight.shape[1] % 32 == 0 else "F32"]
        if known_as := names.get_name(name, [".weight"]):
            writer.add_tensor(known_as, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

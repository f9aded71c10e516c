"""Runs a whole step of a native model in one compiled call."""

from typing import cast

import torch
from torch import Tensor

from engine_worker.checkpoints.config import EMBEDDING, FINAL_NORM
from engine_worker.torch_engine.batch import Batch
from engine_worker.torch_engine.compiled.compiling import table
from engine_worker.torch_engine.compiled.decoder import (
    MATRICES,
    Buffers,
    Decoder,
    DecoderLayer,
    Step,
    most_stages,
)
from engine_worker.torch_engine.compiled.kernels import STEP
from engine_worker.torch_engine.compiled.matrices import PanelMatrix
from engine_worker.torch_engine.compiled.products import NOT_ADAPTED, Matrix
from engine_worker.torch_engine.compiled.tiles import PANEL, Rows, rows_of
from engine_worker.torch_engine.families.llama import Llama
from engine_worker.torch_engine.kernels.cpu.adapters import adapted_step, grouped_by_adapter
from engine_worker.torch_engine.kernels.cpu.attention import (
    StepContexts,
    layer_fields,
    new_scratch,
)
from engine_worker.torch_engine.pool import Pool


class CompiledStepExecutor:
    def __init__(self, model: Llama, pool: Pool) -> None:
        self._model = model
        self._live = model.parameters.live
        self._pool = pool
        self._windows = list({layer.window for layer in model.attention})
        self._threads = torch.get_num_threads()
        self._buffers = self._new_buffers(rows=1)
        # It has only addresses, so that a commit frees the old weights at once.
        self._decoder: Decoder | None = None
        self._decoder_commits = 0

    def run(self, batch: Batch) -> Tensor:
        config = self._model.config
        count = len(batch.tokens)
        assert len(batch.outputs) <= count
        if count > len(self._buffers.residual.values):
            self._buffers = self._new_buffers(rows=1 << (count - 1).bit_length())
        if not all(0 <= token < config.vocab_size for token in batch.tokens.tolist()):
            raise IndexError("a token is not in the vocabulary")
        if batch.carried:
            batch.carry_into(torch.from_numpy(batch.tokens))

        adapted = adapted_outputs = NOT_ADAPTED
        if batch.adapters:
            batch = grouped_by_adapter(batch)
            adapted, adapted_outputs = adapted_step(batch)
        contexts = [StepContexts(batch, self._pool, window) for window in self._windows]
        hidden = torch.empty(len(batch.outputs), config.hidden_size)
        step = Step(
            decoder=self._live_decoder(),
            buffers=self._buffers,
            row_count=count,
            tokens=batch.tokens,
            positions=batch.positions,
            contexts=table(each.fields for each in contexts),
            adapted=adapted,
            outputs=batch.outputs,
            output_count=len(batch.outputs),
            adapted_outputs=adapted_outputs,
            hidden=Rows(hidden, config.hidden_size),
        )
        STEP.run(step, most_stages(config.num_hidden_layers), self._threads)
        return hidden

    def _new_buffers(self, rows: int) -> Buffers:
        config = self._model.config
        heads, kv_heads, head_dim = self._model.attention[0].shape

        def rows_for(width: int) -> Rows:
            return rows_of(torch.zeros(rows, width + -width % PANEL))

        return Buffers(
            residual=rows_for(config.hidden_size),
            kept=rows_for(config.hidden_size),
            normed=rows_for(config.hidden_size),
            qkv=rows_for((heads + 2 * kv_heads) * head_dim),
            attended=rows_for(heads * head_dim),
            gate_up=rows_for(2 * config.intermediate_size),
            angles=rows_for(head_dim),
            scratch=new_scratch(self._model, self._threads),
        )

    def _live_decoder(self) -> Decoder:
        commits = self._model.parameters.commits
        if self._decoder is None or self._decoder_commits != commits:
            config = self._model.config
            self._decoder = Decoder(
                embeddings=self._matrix(EMBEDDING.removesuffix(".weight")),
                layers=table(map(self._layer, range(config.num_hidden_layers))),
                layer_count=config.num_hidden_layers,
                width=config.hidden_size,
                final_norm=self._address(FINAL_NORM),
                eps=config.rms_norm_eps,
                frequencies=self._model.frequencies,
                rope_gain=self._model.rope_gain,
            )
            self._decoder_commits = commits
        return self._decoder

    def _layer(self, number: int) -> DecoderLayer:
        prefix = f"model.layers.{number}."
        attention = self._model.attention[number]
        qkv, output, gate_up, down = (self._matrix(prefix + name) for name in MATRICES)
        return DecoderLayer(
            qkv=qkv,
            output=output,
            gate_up=gate_up,
            down=down,
            attention_norm=self._address(prefix + "input_layernorm.weight"),
            mlp_norm=self._address(prefix + "post_attention_layernorm.weight"),
            query_norm=self._address(prefix + "self_attn.q_norm.weight"),
            key_norm=self._address(prefix + "self_attn.k_norm.weight"),
            attention=layer_fields(attention, self._pool.layers[number]),
            contexts=self._windows.index(attention.window),
        )

    def _matrix(self, name: str) -> Matrix:
        weight = cast("PanelMatrix", self._live[name + ".weight"])
        return weight.fields._replace(bias=self._address(name + ".bias"))

    def _address(self, name: str) -> int:
        """Null for a tensor that the model lacks."""
        return self._live[name].data_ptr() if name in self._live else 0

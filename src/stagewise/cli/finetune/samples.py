"""Generate a reply to a row's prompt, so that the user can watch the model change."""

from typing import Any

import numpy as np
import torch
import transformers

from stagewise.cli.finetune.job import Job, generation_config
from stagewise.cli.finetune.rows import ID, LEARNED
from stagewise.engine.engine import PipelineEngine

_NEW_TOKENS, _TEXT_PROMPT = 32, 32


class Sampler:
    def __init__(self, job: Job, engine: PipelineEngine) -> None:
        self._engine, self._length = engine, job.length
        config: Any = engine.module.config
        has_router_loss = getattr(config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if has_router_loss else {}
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(job.out)
        self._stop_ids = getattr(generation_config(job.model), "eos_token_id", None)
        self._stop_ids = self._tokenizer.eos_token_id if self._stop_ids is None else self._stop_ids

    def sample(self, row: np.ndarray) -> tuple[str, str]:
        """Return the row's prompt, or the start of a plain text, and its greedy continuation."""
        first = int(np.argmax(row[1:] & LEARNED)) + 1
        ids = torch.from_numpy(
            (row[: first if first > 1 else min(_TEXT_PROMPT, -(-len(row) // 2))] & ID).astype(np.int64)
        )
        tokens = self._engine.generate(
            input_ids=ids[None],
            attention_mask=torch.ones_like(ids[None]),
            max_new_tokens=min(_NEW_TOKENS, max(self._length - len(ids), 1)),
            do_sample=False,
            num_beams=1,
            eos_token_id=self._stop_ids,
            pad_token_id=0,
            **self._options,
        )
        return self._tokenizer.decode(ids), self._tokenizer.decode(tokens[0, len(ids) :])

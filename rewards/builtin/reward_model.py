"""The `reward_model` reward: a transformers sequence classifier."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from rewards.records import RewardSetupError


class RewardModel:
    def __init__(self, model: str, device: str, dtype: str, output: str | None) -> None:
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            loaded, report = AutoModelForSequenceClassification.from_pretrained(
                model, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise RewardSetupError(f"cannot load {model}: {error}") from error
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise RewardSetupError(f"{model} has no weights for {min(report['missing_keys'])}. Give a reward model")
        self.model = loaded.to(device).eval()
        labels = {name: index for index, name in loaded.config.id2label.items()}
        if len(labels) > 1 and output not in labels:
            raise RewardSetupError(f"{model} has several labels. Set `output` to one of: {', '.join(labels)}")
        self.index = labels[output] if len(labels) > 1 else None
        positions = getattr(loaded.config.get_text_config(), "max_position_embeddings", None)
        self.context = min(self.tokenizer.model_max_length, positions or self.tokenizer.model_max_length)

    @torch.inference_mode()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        encoded = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        if (longest := max(len(inputs["input_ids"]) for inputs in encoded)) > self.context:
            # Cutting it would let the policy hide anything beyond the cut.
            raise ValueError(f"a sample has {longest} tokens, and the reward model reads {self.context}")
        # A decoder finds each sequence's end by its config's pad token. Without that, they go one by one.
        pad = self.tokenizer.pad_token_id
        can_pad = pad is not None and pad == getattr(self.model.config.get_text_config(), "pad_token_id", None)
        batches = [encoded] if can_pad else [[inputs] for inputs in encoded]
        padded = (self.tokenizer.pad(b, padding=can_pad, padding_side="right", return_tensors="pt") for b in batches)
        logits = torch.cat([self.model(**inputs.to(self.model.device)).logits for inputs in padded]).float()
        return (logits[:, 0] if self.index is None else logits.softmax(-1)[:, self.index]).tolist()

    def _encode(self, prompt: Any, completion: Any) -> Any:
        if isinstance(prompt, str):
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        reply = completion[0]["content"]
        if prompt[-1]["role"] == "assistant":  # the completion continues it
            prompt, reply = prompt[:-1], prompt[-1]["content"] + reply
        if not self.tokenizer.chat_template:
            return self.tokenizer("\n".join(message["content"] for message in prompt), reply, verbose=False)
        text = self.tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}], tokenize=False)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)

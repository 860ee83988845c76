"""Tiny random models that read images, with their processors, and pictures to show them."""

import json

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.support.tiny import ALTERNATING, BOS, DECODER, END, EOS, MROPE, QWEN_VISION, TOKENS, VISION, make_tokenizer

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# The first of each is the placeholder. Last comes what the chat template writes for an image.
SPECIAL = {
    "idefics3": (["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *ROWS], "<image>"),
    "qwen2_5_vl": (QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "qwen3_vl": (QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>", *("\n" * n for n in (2, 3, 4))],
        "<start_of_image>",
    ),
}
PLACEHOLDER = len(TOKENS)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def noise(seed, size=(56, 56)):
    """Blocks of random colours, which stay different when they are scaled."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST)


def _settings(family, window):
    text = {"vocab_size": PLACEHOLDER + len(SPECIAL[family][0]), "bos_token_id": BOS, "eos_token_id": EOS}
    text |= DECODER | {"pad_token_id": None, "max_position_embeddings": 512}
    if family == "idefics3":
        vision = VISION | {"image_size": 32, "patch_size": 8, "num_attention_heads": 2}
        own = {"scale_factor": 2, "image_token_id": PLACEHOLDER, "pad_token_id": 0}
        return own | {"text_config": text | {"model_type": "llama", "num_key_value_heads": 2}, "vision_config": vision}
    if family == "gemma3":
        text |= ALTERNATING | {"query_pre_attn_scalar": 32, "sliding_window": window}
        own = {"image_token_index": PLACEHOLDER, "boi_token_index": PLACEHOLDER + 1, "eoi_token_index": PLACEHOLDER + 2}
        vision = VISION | {"image_size": 42, "patch_size": 14, "num_attention_heads": 2, "vision_use_head": False}
        return own | {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 9}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    # Qwen2.5-VL's windows hold four tokens here, so its tower reorders the rows of a larger image.
    own = {"fullatt_block_indexes": [1], "window_size": 56} if family == "qwen2_5_vl" else {}
    own = own or {"deepstack_visual_indexes": [0], "patch_size": 14, "num_position_embeddings": 16}
    rope = {"rope_parameters": MROPE["rope_parameters"] | ({"mrope_interleaved": True} if family == "qwen3_vl" else {})}
    ids = dict(zip(names, range(PLACEHOLDER, PLACEHOLDER + 4), strict=True))
    return ids | {"text_config": text | rope, "vision_config": QWEN_VISION | own | {"depth": 2}}


def _processor(family):
    special, written = SPECIAL[family]
    tokenizer, template = make_tokenizer(tokens=TOKENS + special), TEMPLATE.replace("IMAGE", written)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", *special]})
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    if family == "gemma3":
        tokenizer._set_model_specific_special_tokens(
            dict(zip(("image_token", "boi_token", "eoi_token"), special, strict=False))
        )
        images = transformers.Gemma3ImageProcessor(size={"height": 42, "width": 42})
        return transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9)
    size = {"shortest_edge": 28 * 28, "longest_edge": 112 * 112}
    kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor()
    if family == "qwen3_vl":
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor()
    return kind(transformers.Qwen2VLImageProcessor(size=size), tokenizer, videos, chat_template=template)


def save_model(folder, family, window=512):
    """All weights are drawn anew, and large: some families start with a projector of zeros."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **_settings(family, window)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.15) if weight.ndim > 1 else weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(folder)
    _processor(family).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    return folder


def plain_inputs(folder, question, images, **settings):
    """What transformers' own processor makes of a question after those images."""
    processor = AutoProcessor.from_pretrained(folder, **settings)
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    given = {"images": [list(images)]} if images else {}
    return dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **given, **settings))


def plain_logprobs(model, inputs, completion):
    """From one forward pass of transformers' own, over the tokens that may be sampled."""
    inputs, added = dict(inputs), torch.tensor([list(completion)])
    inputs.pop("attention_mask")
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], added * (name == "input_ids")], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -added.shape[1] - 1 : -1]
    banned = [PLACEHOLDER, PLACEHOLDER + 1] if "qwen" in model.config.model_type else [PLACEHOLDER]
    return logits.index_fill(1, torch.tensor(banned), -torch.inf).log_softmax(-1).gather(1, added.T)[:, 0]

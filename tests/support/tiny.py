"""Tiny random models and a character tokenizer, small enough for real vLLM to start in seconds."""

import copy
import json
import shutil

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

PAD, BOS, EOS, END = 0, 1, 2, 3
# "ab" is a token that the tokenizer never produces, so decoding and encoding again changes the ids.
TOKENS = ["<pad>", "<s>", "</s>", "<end>", "ab", *"abcdefghijklmnopqrstuvwxyz0123456789 .,:?+-*/=()[]!#$%&\nW_~"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
LATENT = {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
LONG_ROPE = {
    "original_max_position_embeddings": 76,  # between the lengths of the probe and of the longest sample
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
ARCHITECTURES = {
    "llama": DECODER,
    "qwen2": DECODER,
    "qwen3_next": DECODER | EXPERTS | HYBRID | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": DECODER | HYBRID,
    "gemma3_text": DECODER | ALTERNATING | {"query_pre_attn_scalar": 32},
    "phi3": DECODER | LONG_ROPE,
    "phimoe": DECODER | LONG_ROPE | {"num_local_experts": 4},
    "olmo2": DECODER,
    "olmo3": DECODER | ALTERNATING,
    "smollm3": DECODER | {"no_rope_layers": [1, 0]},
    "gpt_oss": DECODER | ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": DECODER | SHARED_EXPERTS | LATENT,
    "glm4_moe": DECODER | SHARED_EXPERTS,
    "qwen3": DECODER,
    "qwen3_moe": DECODER | EXPERTS,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128},  # with its default dropout
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 256, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "granite": DECODER | {"logits_scaling": 3.0},
    "cohere": DECODER | {"logit_scale": 0.5},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
}
# Checkpoints that also read images: the settings of the text part, and the others.
MULTIMODAL = {
    "gemma3": (
        ARCHITECTURES["gemma3_text"],
        {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "mistral3": (
        DECODER | {"model_type": "mistral", "sliding_window": None},
        {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 32}, "tie_word_embeddings": False},
    ),
    "qwen2_5_vl": (DECODER | MROPE, {"vision_config": QWEN_VISION | {"fullatt_block_indexes": [0]}}),
    "qwen3_vl": (DECODER | MROPE, {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}}),
    "qwen3_5": (DECODER | HYBRID, {"vision_config": QWEN_VISION}),
}


def make_tokenizer(chat=True, wrap="<s> $A", tokens=TOKENS):
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="_"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",  # as in many real models
        extra_special_tokens=["<end>"],
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def make_model(architecture, **settings):
    # Weights well above the usual size, so that context matters and a wrong mask shows.
    common = {"vocab_size": len(TOKENS), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    common["initializer_range"] = 0.15
    torch.manual_seed(0)
    if architecture in MULTIMODAL:
        text, rest = copy.deepcopy(MULTIMODAL[architecture])
        config = AutoConfig.for_model(architecture, text_config=common | text | settings, **rest)
        return AutoModelForImageTextToText.from_config(config).eval()
    config = AutoConfig.for_model(architecture, **copy.deepcopy(common | ARCHITECTURES[architecture] | settings))
    return AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, architecture, **settings):
    make_model(architecture, **settings).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    # A second stop token, and sampling defaults that no run may pick up. Without do_sample, as here,
    # transformers loads them but refuses to save them.
    defaults = {"temperature": 0.3, "top_k": 2, "top_p": 0.5, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END], **defaults}))
    return folder


def with_own_code(llama, folder, mark):
    """A copy of a Llama as an architecture that transformers does not know, whose code leaves a mark when it runs."""
    shutil.copytree(llama, folder)
    (folder / "own.py").write_text(f"""
from transformers import LlamaConfig, LlamaForCausalLM
open({str(mark)!r}, "w").close()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
""")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["OwnForCausalLM"]}))
    return folder

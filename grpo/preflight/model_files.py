"""What the driver knows of the model without loading its weights."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer

from grpo.config.sections import ModelSettings
from grpo.errors import InputError
from grpo.preflight.carry_over import carry_over
from grpo.runs.checkpoints import ADAPTER_FILE, DamageError, is_checkpoint, read_checkpoint
from grpo.runs.fingerprints import model_fingerprint
from grpo.runs.folder import read_facts
from rollout_workers.models import DEQUANTISED, auto_class, quantisation

GENERATION_FILE = "generation_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
NAME_THE_BASE = "give it as model.name, with the adapter as model.adapter"
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


class ModelFiles:
    """A model's files in a local folder. Every process loads that folder, so all have the same revision.

    With an adapter, `name` and `folder` are those of its base.
    """

    def __init__(
        self, settings: ModelSettings, key: str = "name", revision: str | None = None, name: str | None = None
    ) -> None:
        """`revision` is the commit that a resumed run began with. A model that another section gives has a `name`."""
        self.name: str = name or getattr(settings, key)
        self.key, self.trusted = key if name else f"model.{key}", settings.trust_remote_code
        # A teacher has a revision of its own, and may be a later one of the student's repository.
        wanted = settings.revision if self.name == settings.name and not name else None
        self.folder = self._locate(self.key, self.name, revision or wanted)
        self.pinned = self.revision  # the commit of what the config names, which may be an adapter
        self.adapter: Path | None = None
        self.adapter_key = self.key
        if key == "name" and (self.folder / ADAPTER_FILE).is_file():
            self._take_adapter(self.name, self.folder)
            self._find_base()
        if key == "name" and settings.adapter:
            self.adapter_key = "model.adapter"
            self._take_adapter(settings.adapter, self._locate(self.adapter_key, settings.adapter, None))
        name, trusted = self.name, self.trusted
        if (self.folder / ADAPTER_FILE).is_file():
            raise InputError(
                f"{self.key}: {name} holds a LoRA adapter, and not a whole model. If it is from a run, "
                "`grpo export RUN FOLDER` merges it into one."
            )
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{self.key}: {name} has no config.json. Give a model's folder or its hub id.")
        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=trusted)
            # An adapter's own tokenizer has the chat template that it was trained with.
            own = self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").is_file() else self.folder
            self.tokenizer: Any = AutoTokenizer.from_pretrained(own, trust_remote_code=trusted)
            # And its own defaults have the stop tokens that it was trained with.
            defaults = (own if (own / GENERATION_FILE).is_file() else self.folder) / GENERATION_FILE
            self.generation_defaults = json.loads(defaults.read_bytes()) if defaults.is_file() else {}
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.key}: {name} brings code of its own. Read it, then set model.trust_remote_code=true."
                ) from error
            raise InputError(f"{self.key}: cannot read the config or tokenizer of {name}: {error}") from error
        if not auto_class(config) or config.is_encoder_decoder:
            raise InputError(f"{self.key}: {name} is a {config.model_type} model. Choose a causal language model.")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # as transformers makes without files
            raise InputError(f"{self.key}: {name} has no tokenizer files. Save the tokenizer beside the model.")
        self.whole_config, self.config = config, config.get_text_config()
        self.context: int | None = getattr(self.config, "max_position_embeddings", None)
        self.processor_folder = own if any(own.glob("*processor_config.json")) else self.folder
        self.processor: Any = None  # in a run with images

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def revision(self) -> str | None:
        return None if self.is_local else self.folder.name

    def _locate(self, key: str, name: str, revision: str | None) -> Path:
        patterns = [*SMALL_FILES, ADAPTER_WEIGHTS, *(["*.py"] if self.trusted else [])]
        folder = Path(name) if Path(name).is_absolute() else _download(key, name, patterns, revision)
        return _checked_model(key, folder) if is_checkpoint(folder) else folder

    def _take_adapter(self, name: str, folder: Path) -> None:
        for file in (ADAPTER_FILE, ADAPTER_WEIGHTS):
            if not (folder / file).is_file():
                raise InputError(
                    f"{self.adapter_key}: {name} has no {file}. Give a LoRA run's model/ or checkpoint, or an "
                    "adapter that peft has saved as safetensors."
                )
        try:
            self.adapter, self.adapter_config = folder, dict(json.loads((folder / ADAPTER_FILE).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.adapter_key}: {folder / ADAPTER_FILE} is damaged ({error}).") from error
        _count(self.adapter_key, folder / ADAPTER_WEIGHTS)

    def _find_base(self) -> None:
        if not (name := str(self.adapter_config.get("base_model_name_or_path") or "")):
            raise InputError(
                f"{self.key}: {self.adapter} does not name its base model. Find that, and {NAME_THE_BASE}."
            )
        self.name = str(Path(name).absolute()) if Path(name).is_dir() else name
        try:
            if self.is_local and not Path(name).is_dir():
                raise InputError(f"{self.key}: {name} does not exist.")
            self.folder = self._locate(self.key, self.name, self.adapter_config.get("revision"))
        except InputError as error:
            raise InputError(
                f"{error}\nThat is the base of the adapter {self.adapter}. If it has moved, {NAME_THE_BASE}."
            ) from error

    def _check_base(self) -> None:
        """An adapter in RUN/model or RUN/checkpoints/STEP/model must get the base that run.json has recorded."""
        folders = self.adapter.resolve().parents[:3:2] if self.adapter and self.adapter.name == "model" else ()
        facts = next(filter(Path.is_file, (folder / "run.json" for folder in folders)), None)
        if facts and read_facts(facts)["fingerprints"]["model.name"] != model_fingerprint(self.folder):
            raise InputError(
                f"{self.key}: {self.name} is not the model that the adapter was trained on. Find that one, and "
                f"{NAME_THE_BASE}."
            )

    def check_trainable(self, in_vllm: bool) -> None:
        """The learner needs plain weights. It can make them from some formats, but vLLM could not take them back."""
        method = quantisation(self.whole_config)
        if method and (in_vllm or method not in DEQUANTISED):
            raise InputError(
                f"{self.key}: {self.name} is quantised ({method}), and training needs plain weights. Choose its "
                "bfloat16 version, or save one as docs/scaling.md shows."
            )

    def check_weights(self) -> None:
        """Checks the weights as far as that can be done without a download."""
        if self.is_local:
            self.fetch_weights()

    def fetch_weights(self) -> None:
        if not self.is_local:
            _download(self.key, self.name, ["*.safetensors"], self.revision)
        self.count_parameters()
        self._check_base()

    def count_parameters(self) -> int:
        count = sum(_count(self.key, path) for path in self.folder.glob("*.safetensors"))
        if not count:
            raise InputError(f"{self.key}: {self.name} has no .safetensors weights. Save it with save_pretrained.")
        return count

    def save_beside_weights(self, folder: Path, stops: Sequence[int] = ()) -> None:
        """Adds all else that the model came with. `stops` are the tokens at which it was trained to stop."""
        if self.processor:  # with the run's settings, so that the model is served the images that it was trained on
            self.processor.save_pretrained(folder)
        for file in () if self.processor else self.processor_folder.glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)
        self.tokenizer.save_pretrained(folder)
        if (adapter := folder / ADAPTER_FILE).exists():  # the learner knows the base only as a folder on this machine
            base = {"base_model_name_or_path": self.name, "revision": self.revision}
            adapter.write_text(json.dumps(json.loads(adapter.read_bytes()) | base, indent=2) + "\n")
        else:
            carry_over(self.folder, self.whole_config, folder)
        (folder / GENERATION_FILE).unlink(missing_ok=True)
        learned = {"eos_token_id": list(stops)} if set(stops) - set(self.stop_token_ids([])) else {}
        if defaults := self.generation_defaults | learned:
            (folder / GENERATION_FILE).write_text(json.dumps(defaults, indent=2) + "\n")

    def stop_token_ids(self, extra: list[str]) -> tuple[int, ...]:
        """Chat models often end a turn with a token that only one of their three configs names."""
        named = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        named.append(self.generation_defaults.get("eos_token_id"))
        for token in extra:
            ids = self.tokenizer.encode(token, add_special_tokens=False)
            if len(ids) != 1:
                raise InputError(
                    f"rollout.stop_tokens: {token!r} is {len(ids)} tokens for this model. Give single tokens."
                )
            named.append(ids)
        ids = {i for entry in named for i in (entry if isinstance(entry, list) else [entry]) if i is not None}
        return tuple(sorted(i for i in ids if i < self.config.vocab_size))


def _download(key: str, name: str, patterns: list[str], revision: str | None) -> Path:
    try:
        with disable_progress_bars():
            skipped = ["*/*", "consolidated*"]  # other formats of the same weights
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=skipped))
    except Exception as error:
        raise InputError(
            f"{key}: {name} is no folder here, and the hub did not give it{f' at {revision}' if revision else ''}: "
            f"{error}\nCheck the spelling and the network. A gated model needs `hf auth login`."
        ) from error


def _count(key: str, path: Path) -> int:
    try:
        with safe_open(path, "pt") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{key}: {path} is damaged ({error}). Fetch or save it again.") from error


def _checked_model(key: str, checkpoint: Path) -> Path:
    try:
        return read_checkpoint(checkpoint).path / "model"
    except DamageError as damage:
        raise InputError(f"{key}: the checkpoint {checkpoint} is damaged: {damage}.") from damage

"""A Hugging Face text model on the meta device, built from its config alone.

Only classes of transformers itself are used, so no code from a model's repository is run.
"""

import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep import errors
from halfstep.cli.terminal import CommandError

_CONFIG = "config.json"
_MOST_BYTES = 16 << 20
# The suffix of each Auto class, and the name of its table. Any of them takes ids and labels.
_LANGUAGE_MODELS = {
    "Seq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "CausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "ImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
}
_CLASSIFIERS = {
    "SequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
}
_BUILT_IN = ("eager", "sdpa")  # any other implementation may name a kernel to download
_IN_PYTHON = "Build it in Python, and call halfstep.plan(model, closure, optimizer)."


class Pretrained:
    """The model, its loss, and the lines of Python that make the real ones.

    Attributes:
        notes: In what the model differs from its checkpoint, in sentences.
    """

    def __init__(self, name: str, tokens: int, lora: int | None) -> None:
        for package in ("transformers", *["peft"] * bool(lora)):
            if importlib.util.find_spec(package) is None:
                raise CommandError(f"plan needs {package}: pip install 'halfstep[{package}]'")
        self.notes: list[str] = []
        self.name, self._tokens, self._lora = name, tokens, lora
        self._source, file = _find_config(name)
        settings = self._read(file)
        self._task = self._choose_task(settings)
        try:
            self._build(settings)
        except CommandError:
            raise
        except Exception as error:  # each architecture has its own ways to refuse a config
            raise CommandError(
                f"transformers cannot build a model from the config of {name!r}: {one_line(error)}"
            ) from None

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            with file.open("rb") as opened:
                text = opened.read(_MOST_BYTES)
            settings = json.loads(text, object_hook=self._without_kernels)
        except OSError as error:
            raise CommandError(f"{str(file)!r} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise CommandError(
                f"{str(file)!r} is not JSON ({one_line(error)}). Give a model's {_CONFIG}."
            ) from None
        if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
            raise CommandError(
                f'{str(file)!r} has no "model_type". Give a transformers model\'s {_CONFIG}.'
            )
        if settings.get("quantization_config"):
            raise CommandError(
                f"{self.name!r} is quantised, which a plan cannot count. Name the original model."
            )
        return settings

    def _without_kernels(self, settings: dict[str, Any]) -> dict[str, Any]:
        for key, value in list(settings.items()):
            if (
                "_implementation" in key
                and isinstance(value, str | dict)
                and value not in _BUILT_IN
            ):
                self.notes.append(f"The plan leaves out the config's {key}, {settings.pop(key)}.")
        return settings

    def _choose_task(self, settings: dict[str, Any]) -> str:
        """That of the checkpoint, or else the architecture's language model."""
        import transformers
        from transformers.models.auto import modeling_auto

        transformers.logging.set_verbosity_error()  # its advice is for a real run
        kind, saved = settings["model_type"], settings.get("architectures")
        saved = [str(each) for each in saved] if isinstance(saved, list) else []
        if kind not in transformers.CONFIG_MAPPING:
            if "auto_map" in settings:
                raise CommandError(
                    f"{self.name!r} needs code from its repository, which plan never runs. "
                    + _IN_PYTHON
                )
            raise CommandError(
                f"transformers {transformers.__version__} has no model type {kind!r}."
                + (
                    errors.suggestion(kind.lower(), transformers.CONFIG_MAPPING.keys())
                    or " Upgrade it."
                )
            )
        tables = (_LANGUAGE_MODELS | _CLASSIFIERS).items()
        classes = {task: getattr(modeling_auto, table).get(kind) for task, table in tables}
        tasks = [task for task, name in classes.items() if name in saved]
        # A speech model may also be listed as a language model, for its decoder alone.
        if not tasks and kind not in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
            tasks = [task for task in _LANGUAGE_MODELS if classes[task]]
            if tasks and saved:
                self.notes.append(f"The plan is for {classes[tasks[0]]}, and not for {saved[0]}.")
        if not tasks:
            raise CommandError(f"{self.name!r} ({kind}) is not a text model. {_IN_PYTHON}")
        return tasks[0]

    def _build(self, settings: dict[str, Any]) -> None:
        import transformers

        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        text = config.get_text_config()
        longest = getattr(text, "max_position_embeddings", None)
        if isinstance(longest, int) and 0 < longest < self._tokens:
            words = f"The model was made for at most {longest:,} tokens."
            if not getattr(text, "rope_parameters", None):  # its table of positions ends there
                raise CommandError(f"{words} Give --tokens {longest} or fewer.")
            self.notes.append(words)
        if hasattr(config, "vision_config"):
            self.notes.append("The batches hold only text, and no images.")
        self._options = {"use_cache": False} if hasattr(text, "use_cache") else {}
        if self._task not in ("CausalLM", "Seq2SeqLM", "ImageTextToText"):
            self._options = {}
        if self._task == "Seq2SeqLM":
            self.notes.append("The targets have as many tokens as the inputs.")
        auto = getattr(transformers, f"AutoModelFor{self._task}")
        with torch.device("meta"):
            self.model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
            self.architecture = type(self.model).__name__
            if self._lora:
                import peft

                adapters = peft.LoraConfig(r=self._lora, target_modules="all-linear")
                self.model = peft.get_peft_model(self.model, adapters)
        self.model.train()

    def closure(self, batch: int) -> Callable[[], Tensor]:
        """The loss of a batch in which no token is padding."""
        config = self.model.config
        token = int(getattr(config.get_text_config(), "pad_token_id", None) == 0)
        ids = torch.full((batch, self._tokens), token)
        labels = ids if self._task in _LANGUAGE_MODELS else torch.zeros_like(ids)
        if self._task == "SequenceClassification":
            labels = torch.zeros(batch, dtype=torch.long)
            if config.num_labels == 1 or config.problem_type == "multi_label_classification":
                labels = torch.zeros(batch, config.num_labels)
        return lambda: self.model(input_ids=ids, labels=labels, **self._options).loss

    def code(self, options: str) -> list[str]:
        """A program up to its first step. `options` are those of `prepare`."""
        auto = f"transformers.AutoModelFor{self._task}"
        lines = [
            f"import {'halfstep, peft' if self._lora else 'halfstep'}, torch, transformers",
            f"model = {auto}.from_pretrained({json.dumps(self._source, ensure_ascii=False)})",
        ]
        if self._lora:
            adapters = f'peft.LoraConfig(r={self._lora}, target_modules="all-linear")'
            lines.append(f"model = peft.get_peft_model(model, {adapters})")
        labels = "ids" if self._task in ("CausalLM", "ImageTextToText") else "labels"
        more = "".join(f", {name}={value}" for name, value in self._options.items())
        return [
            *lines,
            "optimizer = torch.optim.AdamW(model.train().parameters())",
            f"run = halfstep.prepare(model, optimizer, {options})",
            f"# for each batch: run.backward(model(ids, labels={labels}{more}).loss)",
            "# for each step:  run.step()",
        ]


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _find_config(name: str) -> tuple[str, Path]:
    """What `from_pretrained` must be given, and the config on this machine."""
    path = Path(os.path.expanduser(name))
    if name.strip() and os.path.isdir(path):
        if not os.path.exists(path / _CONFIG):
            adapter = os.path.exists(path / "adapter_config.json")
            cure = "Name its base model, with --lora." if adapter else "Give a model's folder."
            raise CommandError(f"the folder {name!r} has no {_CONFIG}. {cure}")
        return str(path), path / _CONFIG
    if name.strip() and os.path.exists(path):
        return str(path.parent), path
    return name, _download(name)


def _download(name: str) -> Path:
    import huggingface_hub
    from huggingface_hub import errors as hub

    unknown = f"{name!r} is neither a folder nor a model that the Hugging Face Hub shows you"
    try:
        return Path(huggingface_hub.hf_hub_download(name, _CONFIG))
    except hub.HFValidationError:
        problem = f"{name!r} is neither a folder nor a name such as 'openai-community/gpt2'."
    except hub.GatedRepoError:
        problem = f"{name!r} is gated. Accept its terms on the Hub, and run `hf auth login`."
    except hub.RepositoryNotFoundError:
        problem = f"{unknown}. Check the name, and run `hf auth login` if it is private."
    except hub.LocalEntryNotFoundError:
        problem = (
            f"{name!r} is not a folder, and its config cannot be fetched from the Hugging Face "
            f"Hub. Check the name and the connection, or give a folder that has its {_CONFIG}."
        )
    except hub.EntryNotFoundError:
        problem = f"{name!r} has no {_CONFIG} on the Hub. Name a transformers model."
    except hub.HfHubHTTPError as error:
        problem = f"{unknown} (status {error.response.status_code}). Check the name."
    except OSError as error:
        problem = f"the config of {name!r} cannot be fetched: {one_line(error)}"
    raise CommandError(problem)

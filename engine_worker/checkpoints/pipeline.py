"""Whether a checkpoint embeds or classifies, and what follows its transformer.

sentence-transformers' files say so, and otherwise config.json. Whatever they ask for is either
honoured or refused.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError

from engine_worker.checkpoints.config import architecture_of, read_raw_config, transformers_config
from engine_worker.checkpoints.json_files import ConfigError, parse_json, read_json
from tidegate.protocol.pooling import Activation, Pooling
from tidegate.protocol.wire import describe

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_USUAL_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_TRANSFORMER_SETTINGS = "sentence_*_config.json"  # old checkpoints name their family
TASK_FILES = [MODULES, _USUAL_TRANSFORMER_SETTINGS]

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Older files have a switch for each mode. The results are joined in this order.
_MODE_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WITH_FOLDERS = ("Pooling", "Dense", "LayerNorm")
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_SCORE_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
# Of the arguments that the files may hold for transformers, these change no result here.
_HARMLESS_ARGUMENTS = {"trust_remote_code", "padding_side", "dtype", "torch_dtype"}

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Dense:
    inputs: int
    outputs: int
    has_bias: bool
    activation: str  # a class of `torch.nn`
    adds_input: bool

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.outputs, self.inputs)}
        if self.has_bias:
            shapes["linear.bias"] = (self.outputs,)
        if self.adds_input and self.inputs != self.outputs:
            shapes["residual.weight"] = (self.outputs, self.inputs)
        return shapes


@dataclass(frozen=True, slots=True)
class LayerNorm:
    width: int

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"norm.weight": (self.width,), "norm.bias": (self.width,)}


@dataclass(frozen=True, slots=True)
class Normalize:
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}


Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True, slots=True)
class Pipeline:
    card: Pooling
    modes: tuple[Mode, ...] = ()  # none for a `...ForSequenceClassification`, which has a head
    # What follows the pooling, by its module's name. That and a dot precede its tensors' names.
    layers: dict[str, Layer] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)  # of the layers that have tensors
    max_seq_length: int | None = None
    lowercases: bool = False
    # Of a classifier. A decoder's head reads the last token before it.
    pad_token: int | None = None

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"{module}.{name}": shape
            for module, layer in self.layers.items()
            for name, shape in layer.tensor_shapes().items()
        }


def is_pooling_model(folder: Path) -> bool:
    """It reads only the `TASK_FILES` and config.json. Raises ConfigError."""
    if (folder / MODULES).exists():
        # A reranker that answers "yes" or "no" is a language model, whose logprobs are its scores.
        settings = read_json(folder / _USUAL_TRANSFORMER_SETTINGS, optional=True)
        return settings.get("transformer_task") not in ("text-generation", "any-to-any")
    raw = read_raw_config(folder)
    if _is_classifier(raw):
        return True
    if not _architecture(raw).endswith(("ForMaskedLM", "ForPreTraining", "Model")):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_encoder = raw.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_encoder and not _architecture(raw).endswith("HeadModel")


def read_pipeline(folder: Path, raw: dict[str, Any]) -> Pipeline:
    """`raw` is the model's config.json. Raises ConfigError."""
    config = transformers_config(raw)
    has_modules = (folder / MODULES).exists()
    others = read_modules(folder)[1:] if has_modules else []  # than the Transformer
    model = _read(_ModelSettings, folder / _MODEL_SETTINGS if has_modules else None)
    transformer = _read_transformer(folder) if has_modules else _TransformerSettings()

    has_head = transformer.has_head if has_modules else _is_classifier(raw)
    if has_head and others:
        raise ConfigError(f"{MODULES} lists {others[0].kind} after a classifier's scores")
    pooling = _PoolingSettings() if has_head or not has_modules else _read_pooling(folder, others)
    modes = () if has_head else pooling.modes
    layers = {each.name: layer for each in others[1:] if (layer := _read_layer(folder, each))}
    width = config.num_labels if has_head else len(modes) * config.get_text_config().hidden_size
    dimensions = _width_after(layers, width)

    classifies = has_head or model.model_type == "CrossEncoder"
    names = config.id2label if has_head else {}
    labels = [str(names.get(index, f"LABEL_{index}")) for index in range(dimensions)]
    matryoshka = _validated(_Matryoshka, raw, folder / "config.json")
    last_layer = list(layers.values())[-1:]
    card = Pooling(
        task="classify" if classifies else "embed",
        dimensions=dimensions,
        labels=labels if classifies else [],
        activation=_activation(model, raw, dimensions) if classifies else "none",
        normalizes=last_layer == [Normalize()],
        is_matryoshka=matryoshka.is_matryoshka or bool(matryoshka.matryoshka_dimensions),
        matryoshka_dimensions=matryoshka.matryoshka_dimensions or [],
        default_dimensions=model.truncate_dim,
        prompts=model.all_prompts(),
        default_prompt=model.default_prompt(),
        include_prompt=pooling.include_prompt,
        uses_chat_template="message" in transformer.modality_config,
    )
    folders = {each.name: each.path for each in others if _has_tensors(layers.get(each.name))}
    pad_token = getattr(config, "pad_token_id", None) if has_head else None
    longest = transformer.max_seq_length
    return Pipeline(card, modes, layers, folders, longest, transformer.do_lower_case, pad_token)


# The files' contents


class _Module(BaseModel):
    name: str
    path: str = Field(pattern=r"^\w*$")
    type: str

    @property
    def kind(self) -> str:
        """The library has moved its classes between packages. Another's keeps its whole name."""
        is_built_in = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_built_in else self.type


class _ModelSettings(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    def all_prompts(self) -> dict[str, str]:
        """An empty one overrules the default, and an embedding model always has these two."""
        implied = ("query", "document") if self.model_type == "SentenceTransformer" else ()
        return {name: self.prompts.get(name) or "" for name in (*implied, *self.prompts)}

    def default_prompt(self) -> str | None:
        name = self.default_prompt_name
        if name and name not in self.prompts:
            raise ConfigError(f"{_MODEL_SETTINGS} has no prompt {name!r}, which is its default")
        return name if name and self.prompts[name] else None


class _TransformerSettings(BaseModel):
    model_config = ConfigDict(extra="allow")

    transformer_task: Literal["feature-extraction", "sequence-classification"] = (
        "feature-extraction"
    )
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    unpad_inputs: bool | None = None

    @property
    def has_head(self) -> bool:
        return self.transformer_task == "sequence-classification"


class _PoolingSettings(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        stated = self.pooling_mode
        if stated:
            return (stated,) if isinstance(stated, str) else tuple(stated)
        switches = self.model_extra or {}
        modes = tuple(mode for name, mode in _MODE_SWITCHES.items() if switches.get(name))
        return modes or ("mean",)


class _LayerSettings(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class _DenseSettings(_LayerSettings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LayerNormSettings(BaseModel):
    dimension: PositiveInt


class _Matryoshka(BaseModel):
    """vLLM's keys in config.json."""

    is_matryoshka: bool = False
    matryoshka_dimensions: list[PositiveInt] | None = None


def _read(kind: type[T], path: Path | None) -> T:
    """A file that is not there says nothing."""
    return _validated(kind, read_json(path, optional=True) if path else {}, path)


def _validated(kind: type[T], value: object, path: Path | None) -> T:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"can't honour {path}: {describe(error)}") from None


def read_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    try:
        modules = _validated(list[_Module], parse_json(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"can't read {path}: {error}") from error
    if not modules or modules[0].kind != "Transformer":
        found = modules[0].kind if modules else "nothing"
        raise ConfigError(f"{path} begins with {found}, and only a Transformer is supported there")
    # Only such folders are downloaded, watched and saved.
    for module in modules[1:]:
        if module.kind in _WITH_FOLDERS and f"_{module.kind}" not in module.path:
            usual = f"{module.name}_{module.kind}"
            raise ConfigError(f"{path} has {module.kind} in {module.path!r}; rename that {usual!r}")
    if modules[0].path:
        raise ConfigError(
            f"{path} has the Transformer in a subfolder; load the model with "
            "sentence-transformers, and save it again"
        )
    return modules


def _read_transformer(folder: Path) -> _TransformerSettings:
    usual = folder / _USUAL_TRANSFORMER_SETTINGS
    path = usual if usual.exists() else min(folder.glob(_TRANSFORMER_SETTINGS), default=usual)
    settings = _read(_TransformerSettings, path)
    for name, value in (settings.model_extra or {}).items():
        if value and not (isinstance(value, dict) and value.keys() <= _HARMLESS_ARGUMENTS):
            raise ConfigError(f"can't honour {path}: {name} is not supported")
    usual_call = ("forward", "logits" if settings.has_head else "last_hidden_state")
    for modality in {"text", "message"} & settings.modality_config.keys():
        stated = settings.modality_config[modality]
        call = (stated.get("method"), stated.get("method_output_name"))
        if call != usual_call:
            raise ConfigError(f"can't honour {path}: it takes {call[1]} from the model's {call[0]}")
    return settings


def _read_pooling(folder: Path, modules: list[_Module]) -> _PoolingSettings:
    if not modules or modules[0].kind != "Pooling":
        found = modules[0].kind if modules else "nothing"
        raise ConfigError(f"{MODULES} lists {found} after the Transformer, where Pooling is needed")
    path = folder / modules[0].path / "config.json"
    return _validated(_PoolingSettings, read_json(path), path)


def _read_layer(folder: Path, module: _Module) -> Layer | None:
    path = folder / module.path / "config.json"
    match module.kind:
        case "Dropout":
            return None
        case "Normalize":
            _read(_LayerSettings, path)
            return Normalize()
        case "LayerNorm":
            return LayerNorm(_validated(_LayerNormSettings, read_json(path), path).dimension)
        case "Dense":
            dense = _validated(_DenseSettings, read_json(path), path)
            activation = _torch_class(dense.activation_function, _DENSE_ACTIVATIONS)
            return Dense(
                dense.in_features, dense.out_features, dense.bias, activation, dense.use_residual
            )
    raise ConfigError(
        f"{MODULES} lists {module.kind}, but only Dense, LayerNorm, Dropout and Normalize are "
        "supported after the pooling"
    )


def _has_tensors(layer: Layer | None) -> bool:
    return bool(layer and layer.tensor_shapes())


def _width_after(layers: dict[str, Layer], width: int) -> int:
    for layer in layers.values():
        if isinstance(layer, Dense):
            if layer.inputs != width:
                raise ConfigError(f"a Dense module takes {layer.inputs} numbers, but gets {width}")
            width = layer.outputs
    return width


def _activation(model: _ModelSettings, raw: dict[str, Any], labels: int) -> Activation:
    """sentence-transformers has kept it in three places. The defaults are transformers'."""
    stated = (
        model.activation_fn
        or (raw.get("sentence_transformers") or {}).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    if stated:
        return _SCORE_ACTIVATIONS[_torch_class(str(stated), tuple(_SCORE_ACTIVATIONS))]
    if raw.get("problem_type") == "regression":
        return "none"
    is_multi_label = raw.get("problem_type") == "multi_label_classification"
    return "sigmoid" if labels == 1 or is_multi_label else "softmax"


def _torch_class(path: str, supported: tuple[str, ...]) -> str:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in supported:
        raise ConfigError(
            f"the activation {path!r} is not supported; these are: {', '.join(supported)}"
        )
    return name


def _architecture(raw: dict[str, Any]) -> str:
    return architecture_of(raw) or ""


def _is_classifier(raw: dict[str, Any]) -> bool:
    return _architecture(raw).endswith("ForSequenceClassification")

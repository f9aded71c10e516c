"""A tensor's name in a checkpoint, from its name in a model that is being trained."""

# torch.compile, activation checkpointing and FSDP each hold the module that they wrap under a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# DDP's name is an ordinary word, which a model may use too. But DDP wraps only whole models.
_DDP_PREFIX = "module."
# TRL's model with a value head holds the language model under this name.
_VALUE_MODEL_PREFIX = "pretrained_model."


def without_wrappers(name: str) -> str:
    words = [word for word in name.split(".") if word not in _WRAPPERS]
    return ".".join(words).removeprefix(_DDP_PREFIX).removeprefix(_VALUE_MODEL_PREFIX)

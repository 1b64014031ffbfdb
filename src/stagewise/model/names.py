"""Name a tensor alike whether or not `torch.compile` has wrapped a module on its path."""


def uncompiled(name: str) -> str:
    """The wrapper passes attributes on to its module, so this name still leads to the tensor."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")

"""Give a tensor the same name whether or not `torch.compile` has wrapped a module on its path."""


def uncompiled(name: str) -> str:
    """Remove the wrappers from a name. It still resolves, since a wrapper forwards attributes to its module."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")

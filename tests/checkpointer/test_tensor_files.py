"""Every tensor that the streaming writer stores is read back, and a damaged file raises ValueError."""

import os

import pytest
import torch

from stagewise.checkpointer.tensor_files import Lazy, TensorFile, write_tensors


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.complex128])
def test_a_tensor_is_read_back(tmp_path, dtype, shape):
    """safetensors has no complex128, so it is stored as bytes."""
    tensor = torch.randn(shape).to(dtype)
    write_tensors(tmp_path / "file", {"a": Lazy.of(tensor)})
    assert torch.equal(TensorFile(tmp_path / "file").read_into("a", torch.zeros(shape, dtype=dtype)), tensor)


def test_a_file_that_is_truncated_before_or_after_opening(tmp_path):
    size = write_tensors(path := tmp_path / "file", {"a": Lazy.of(torch.ones(4))}).bytes
    lazy = TensorFile(path).lazy("a")
    os.truncate(path, size - 1)
    for read in (lazy.get, lambda: TensorFile(path)):
        with pytest.raises(ValueError, match="cut short"):
            read()

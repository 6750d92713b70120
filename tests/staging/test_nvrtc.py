"""Finding NVRTC. compile_kernel.py, which .ci/native runs, compiles with real ones."""

import pytest
import torch

from p2psync._staging import nvrtc


def test_the_wheel_of_torchs_cuda_release_is_preferred(tmp_path, monkeypatch):
    libraries = [
        tmp_path / "nvidia/cu98/lib/libnvrtc.so.98",
        tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.97",
    ]
    for library in libraries:
        library.parent.mkdir(parents=True)
        library.touch()
    monkeypatch.syspath_prepend(tmp_path)
    for release, expected in [("98.0", libraries[0]), ("97.4", libraries[1]), ("96.1", "libnvrtc.so.96")]:
        monkeypatch.setattr(torch.version, "cuda", release)
        assert nvrtc.find_library() == str(expected)


def test_a_missing_library_is_named():
    with pytest.raises(nvrtc.NvrtcError, match="cannot load NVRTC: libnvrtc.so.96"):
        nvrtc.Nvrtc("libnvrtc.so.96")

import huggingface_hub
import pytest

from fairdraw.errors import UserError
from fairdraw.files.hub import find_model_file


def test_only_the_preferred_format_that_a_model_has_is_downloaded(tmp_path, monkeypatch):
    def download(model, allow_patterns):
        for name in {"w.safetensors", "w.bin"} & set(allow_patterns):
            (tmp_path / name).touch()
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    found = find_model_file("some/model", ["unet/w.safetensors", "w.safetensors", "w.bin"])
    assert [found] == list(tmp_path.iterdir()) == [tmp_path / "w.safetensors"]
    assert find_model_file("some/model", ["absent.json"]) is None


def test_an_unreachable_hub_is_a_clear_error(monkeypatch):
    def download(model, allow_patterns):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match="Check the name and the network"):
        find_model_file("some/model", ["config.json"])

import pytest
from huggingface_hub.utils import filter_repo_objects

from hpc_rl.errors import BadInput
from hpc_rl.lm.model.files import count_parameters, fetch_model


@pytest.mark.parametrize(("trusted", "code"), [(False, []), (True, ["modeling_own.py"])])
def test_a_models_code_is_downloaded_only_if_it_is_trusted(tmp_path, monkeypatch, trusted, code):
    on_hub = ["config.json", "model.safetensors", "modeling_own.py", "examples/demo.py"]

    def download(name, **patterns):
        for file in filter_repo_objects(on_hub, **patterns):
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    folder = fetch_model("lab/own", trusted).folder
    assert sorted(file.name for file in folder.iterdir()) == [*on_hub[:2], *code]


def test_a_starting_model_that_was_cut_short_is_refused(tiny_llama, tmp_path):
    assert count_parameters(tiny_llama) == 107_200
    (tmp_path / "model.safetensors").write_bytes(
        (tiny_llama / "model.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(BadInput, match=r"model\.safetensors is damaged"):
        count_parameters(tmp_path)

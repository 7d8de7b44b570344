import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.lm.engines.torch.network import read_weights
from hpc_rl.lm.training.hf_export import export_files, export_pieces, tensor_recipes
from hpc_rl.weights.buckets import plan_buckets, write_export
from hpc_rl.weights.export import Export
from tests.lm.training.test_lora import SMALL


def test_projections_that_sglang_fuses_are_never_in_different_buckets():
    small = SMALL | {"num_key_value_heads": SMALL["num_attention_heads"], "q_lora_rank": 8}
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **small))
    buckets = plan_buckets(Export(export_pieces(network, tensor_recipes(network)), {}), size=1)
    pairs = [{e.name.split(".")[-2] for e in b.entries} for b in buckets if len(b.entries) > 1]
    assert pairs == [{"q_a_proj", "kv_a_proj_with_mqa"}] * SMALL["num_hidden_layers"]


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        ("qwen2", {"tie_word_embeddings": True}, "model.embed_tokens.weight"),
        ("gpt2", {}, "transformer.wte.weight"),
        ("gpt_neox", {}, "embed_out.weight"),
        (
            "qwen3_moe",
            {"num_experts": 8, "moe_intermediate_size": 8},
            "model.layers.0.mlp.experts.7.up_proj.weight",
        ),
        ("mixtral", {}, "model.layers.0.block_sparse_moe.experts.1.w3.weight"),
    ],
)
def test_an_export_has_the_tensors_that_transformers_would_save(tmp_path, kind, settings, name):
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL, **settings))
    network.save_pretrained(tmp_path / "theirs")
    export = Export(
        export_pieces(network, tensor_recipes(network)), export_files(network, tmp_path)
    )
    write_export(export, tmp_path / "ours", 20_000)

    ours = read_weights(tmp_path / "ours")
    assert name in ours and max(len(piece.sources) for piece in export.pieces) == 1
    torch.testing.assert_close(ours, read_weights(tmp_path / "theirs"), rtol=0, atol=0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)

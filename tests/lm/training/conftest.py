import pytest
from transformers import AutoModelForCausalLM


@pytest.fixture
def network(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)

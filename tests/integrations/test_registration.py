"""`attn_implementation="pantile"` needs only `import pantile`."""

import subprocess
import sys

import pytest

BUILD = """
from pantile.runtime.inspection import observe
config = transformers.LlamaConfig(vocab_size=8, hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
model = transformers.AutoModel.from_config(config, attn_implementation="pantile")
with observe() as launches:
    model(model.dummy_inputs["input_ids"])
assert "attention" in {launch.name for launch in launches}
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import sys, pantile; assert not {'torch', 'transformers'} & set(sys.modules); import transformers",
        pytest.param("import transformers, pantile", marks=pytest.mark.slow),
        pytest.param("import transformers; transformers.LlamaModel; import pantile", marks=pytest.mark.slow),
    ],
    ids=["pantile first", "transformers first", "a model first"],
)
def test_either_order_of_imports(imports):
    subprocess.run([sys.executable, "-c", imports + BUILD], check=True)

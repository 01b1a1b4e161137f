import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ray_fair.core.errors import RunError
from ray_fair.link.splits import get_link_split
from ray_fair.pipelines.export import export_encoder
from tests.link.factories import (
    ENCODERS,
    FAIRTAG,
    FEW_STEPS,
    SIMTEG,
    TOP_LORA,
    get_encoder_output,
    get_encoder_stage,
)

RELOAD_SCRIPT = """
import sys, numpy as np, torch
from transformers import AutoModelForTextEncoding, AutoTokenizer

for directory in sys.argv[1:]:
    model = AutoModelForTextEncoding.from_pretrained(f"{directory}/model")
    tokenizer = AutoTokenizer.from_pretrained(f"{directory}/model")
    texts = np.load(f"{directory}/texts.npy").tolist()
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    with torch.no_grad():
        embeddings = ((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()
    head = np.load(f"{directory}/link_head.npz")
    products = embeddings[0::2] * embeddings[1::2]
    hidden = np.maximum(products @ head["hidden.weight"].T + head["hidden.bias"], 0)
    logits = hidden @ head["out.weight"][0] + head["out.bias"]
    np.savez(f"{directory}/reloaded.npz", embeddings=embeddings, logits=logits)
assert "ray_fair" not in sys.modules
"""


def test_export_reproduces_the_logits_without_ray_fair(runner, get_model_directory, tmp_path):
    lora = SIMTEG | TOP_LORA | FEW_STEPS
    t5 = lora | {"encoder.lm": get_model_directory("t5"), "encoder.precision": "float32"}
    cases = {tmp_path / "full": FAIRTAG, tmp_path / "lora": lora, tmp_path / "t5 lora": t5}
    nodes = get_link_split(runner.get_output(runner.data), 1).train_edges[:8].ravel()
    for directory, values in cases.items():
        export_encoder(get_encoder_stage(runner, values), runner.get_output, directory)
        np.save(directory / "texts.npy", np.array(runner.dataset.texts)[nodes])
    subprocess.run([sys.executable, "-c", RELOAD_SCRIPT, *cases], check=True)

    for directory, values in cases.items():
        stored = get_encoder_output(runner, values).arrays
        reloaded = np.load(directory / "reloaded.npz")
        np.testing.assert_array_equal(np.load(directory / "embeddings.npy"), stored["embeddings"])
        np.testing.assert_allclose(reloaded["embeddings"], stored["embeddings"][nodes], atol=1e-5)
        np.testing.assert_allclose(reloaded["logits"], stored["logits"][:8], atol=1e-5)
        inference_keys = ("encoder.lm", "encoder.max_length", "encoder.precision")
        vanilla = {"encoder": "vanilla"} | {
            key: values[key] for key in inference_keys if key in values
        }
        untuned = get_encoder_output(runner, vanilla).arrays["embeddings"]
        assert np.abs(reloaded["embeddings"] - untuned[nodes]).max() > 1e-3


def test_rejects_missing_trained_weights(runner, tmp_path):
    stage = get_encoder_stage(runner, FAIRTAG)

    def get_output_without_weights(parent):
        return replace(runner.get_output(parent), weights={})

    with pytest.raises(RunError, match="trained weights lack"):
        export_encoder(stage, get_output_without_weights, tmp_path)
    assert not any(tmp_path.iterdir())
    with pytest.raises(RunError, match="trained weights lack"):
        stage.load_entry()(runner.context, **stage.build_arguments(get_output_without_weights))


@pytest.mark.parametrize(("name", "width"), [("shallow", 64), ("vanilla", 32)])
def test_untuned_encoder_exports_only_embeddings(runner, tmp_path, name, width):
    export_encoder(get_encoder_stage(runner, ENCODERS[name]), runner.get_output, tmp_path / "out")
    (path,) = (tmp_path / "out").iterdir()
    assert np.load(path).shape == (200, width)

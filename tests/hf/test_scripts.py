"""The scripts and the docs' example, on a tiny model."""

import re

import pytest

import moedist
from tests.hf.models import VOCABULARY, tiny, transformers
from tests.processes import ROOT
from tests.ranks import printed_by


@pytest.fixture
def folder(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    tiny("granitemoe").save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(str(2 + n % 7) for n in range(600)))
    return tmp_path


def test_fine_tuning_on_two_ranks_learns_and_exports(folder):
    options = f"--model={folder}/model", f"--text={folder}/text", f"--output={folder}/out"
    output = printed_by(2, "scripts/finetune_hf.py", *options, "--length=16", "--steps=8", "--lr=3e-3")
    before, after = map(float, re.findall(r"held-out loss (\S+)", output))
    ids = transformers.AutoTokenizer.from_pretrained(folder / "out")(
        "2 3 4 5 6 7 8 " * 2, return_tensors="pt"
    ).input_ids
    assert after < 0.5 * before and moedist.hf.from_pretrained(folder / "out")(ids, labels=ids).loss < 0.5 * before


def test_adapters_on_two_ranks_learn_and_load_in_stock_peft(folder):
    peft = pytest.importorskip("peft")
    options = f"--model={folder}/model", f"--text={folder}/text", f"--output={folder}/adapters", "--rank=8"
    output = printed_by(2, "scripts/finetune_hf.py", *options, "--length=16", "--steps=8", "--lr=3e-2")
    before, after = map(float, re.findall(r"held-out loss (\S+)", output))
    ids = transformers.AutoTokenizer.from_pretrained(folder / "adapters")(
        "2 3 4 5 6 7 8 " * 2, return_tensors="pt"
    ).input_ids
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    stock = peft.PeftModel.from_pretrained(base, folder / "adapters")
    assert after < 0.9 * before and stock(ids, labels=ids).loss < 0.9 * before


def test_the_example_of_adapters_runs(folder, monkeypatch):
    code = (ROOT / "docs" / "adapters.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(folder)
    exec(re.sub(r'"ibm-granite/.*?"', '"model"', code).replace('"adapters"', '"example"'), names := {})
    loaded = moedist.hf.from_pretrained("model", "nvfp4_w4a8", frozen=True, device=names["device"])
    moedist.hf.load_adapters(loaded, "example")
    assert loaded(names["ids"]).logits.equal(names["model"](names["ids"]).logits)
    assert not loaded(names["ids"]).logits.equal(names["reference"])


def test_divergence_is_zero_only_without_quantization(folder):
    options = f"--model={folder}/model", f"--text={folder}/text", "--length=16", "--recipes", "nvfp4", "bf16"
    quantized, exact = map(float, re.findall(r"KL (\S+)", printed_by(0, "scripts/divergence_hf.py", *options)))
    assert exact == 0 < quantized


def test_the_page_s_example_runs(folder, monkeypatch):
    code = (ROOT / "docs" / "transformers.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(folder)
    exec(re.sub(r'"ibm-granite/.*?"', '"model"', code), {})
    assert "nvfp4-pack-quantized" in (folder / "tuned" / "config.json").read_text()

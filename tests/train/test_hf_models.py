"""`model=hf`: training a transformers model, and what becomes of its runs."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

import moedist
from moedist.train import export, generate, load_model
from moedist.train.checkpoints.checkpoint import checkpoints_of
from moedist.train.data.corpus import Corpus, micro_batches
from moedist.train.models.causal_lm import Loss
from moedist.train.placement import check_model, distribute, make_model
from moedist.train.ranks import Ranks
from moedist.train.settings.settings_file import read_settings
from tests.hf.models import VOCABULARY, tiny, tokens, transformers
from tests.sides import BEST_DEVICE, GPU, all_same, error, within
from tests.train.bases import TEMPLATE, resuming, save_base, train_each, validation_loss
from tests.train.runs import results, settings
from tests.train.test_checkpoints import assert_same_end, tensors

ALONE = Ranks(0, 1, BEST_DEVICE)
ADAPTED = "model.frozen=true", "model.adapter_rank=4", "recipe=nvfp4_w4a8", "optimizer.lr=0.04"
EXACT = 0.02 if GPU else 1e-5  # a GPU runs under bf16 autocast


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    from harness.families import tiny_model

    folder = save_base(tmp_path_factory.mktemp("vision"))
    tiny_model("qwen3_vl_moe").bfloat16().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("biased"), "glm4_moe")


def made(base, *overrides, vocab_size=VOCABULARY, ranks=ALONE):
    given = settings("model=hf", f"model.name={base}", "recipe=bf16", *overrides)
    check_model(given, ranks)
    return make_model(given, vocab_size, ranks)


@pytest.fixture(scope="module")
def runs(base, biased, vision, tmp_path_factory):
    """Runs on two ranks, of which most are then resumed from their second step."""
    folder, hf = tmp_path_factory.mktemp("runs"), ("model=hf", f"model.name={base}")
    drawn = *hf, "model.pretrained=false", "model.config.num_hidden_layers=1", "recipe=bf16"
    jobs = {
        "whole": (*hf, "optimizer.lr=3e-3", "accumulation_steps=2", "balance=aux_loss", "log_every=3", "recipe=fp8"),
        "adapted": (*hf, *ADAPTED, "activation_checkpointing=true"),
        "frozen": (*hf, "model.frozen=true", "parallel=fsdp", "model.bf16_layers=[0]"),
        "biased": ("model=hf", f"model.name={biased}", *ADAPTED, "balance=bias", "parallel=replicated"),
    }
    jobs["whole"] += "switch.step=3", "switch.recipe=nvfp4", "model.bf16_layers=[-1]"
    jobs |= {f"{name} resumed": resuming(folder / name) for name in jobs}
    jobs |= {f"drawn {name}": (*drawn, f"parallel={name}") for name in ("expert", "fsdp", "replicated")}
    jobs["muon"] = *drawn, "optimizer=muon"
    jobs["bytes"] = *drawn, "data.tokenizer=bytes", "model.config.vocab_size=256", "model.config.eos_token_id=9"
    jobs["wide adapted"] = *hf, "model.adapter_rank=4", "recipe=bf16", "optimizer.lr=0.04", "steps=1"
    jobs["plain"] = *hf, "recipe=bf16", "parallel=fsdp", "accumulation_steps=2", "balance.aux_loss=0.5"
    jobs["plain"] += "optimizer.lr=1e-3", "optimizer.schedule=constant", "optimizer.weight_decay=0"
    jobs["vision"] = "model=hf", f"model.name={vision}", "recipe=bf16", "steps=2"
    moved = shutil.copytree(base, folder / "moved")
    whole_fsdp = "parallel.fsdp=true", "parallel.shard_experts=false"
    jobs["moved run"] = resuming(folder / "adapted", f"model.name={moved}", *whole_fsdp)
    jobs["other format"] = resuming(folder / "adapted", "recipe=mxfp4_w4a8")
    refusals = train_each(2, folder, jobs)
    assert list(refusals) == ["other format"] and "keep the recipe's weight format" in refusals["other format"]
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "frozen", "biased", "adapted"])
def test_a_run_resumes_bit_for_bit(runs, name):
    assert results(runs / f"{name} resumed") == results(runs / name)[-1:]
    ours, theirs = (tensors(checkpoints_of(runs / each)[-1]) for each in (name, f"{name} resumed"))
    assert ours.keys() == theirs.keys() and all_same(ours.values(), [theirs[key] for key in ours])


@pytest.mark.slow
def test_records_have_the_loss_the_load_and_the_quantization_error(runs):
    first, last = results(runs / "whole")
    assert last["loss"] < first["loss"] and (first["recipe"], last["recipe"]) == ("fp8", "nvfp4")
    assert 0.03 * 2 <= last["aux_loss"] < 0.03 * 4 and last["wire_bytes"] > 0
    assert [sum(layer) for layer in last["expert_tokens"]] == [2 * 4 * 16 * 2] * 2
    assert [sum(layer) for layer in last["validation_expert_tokens"]] == [4 * 16 * 2] * 2
    assert 0.05 < last["quantization_error"][0] < 0.4 and last["quantization_error"][1] == 0
    assert [each > 0 for each in results(runs / "frozen")[-1]["quantization_error"]] == [False, True]
    assert_same_end(runs / "whole resumed", runs / "whole")


@pytest.mark.slow
def test_every_placement_draws_the_same_model_and_takes_the_same_steps(runs):
    want = results(runs / "drawn expert")
    for name in ("fsdp", "replicated"):
        for key in ("loss", "grad_norm", "aux_loss"):
            got = [each[key] for each in results(runs / f"drawn {name}")]
            assert got == pytest.approx([each[key] for each in want], rel=EXACT)
    (moved,), adapted = results(runs / "moved run"), results(runs / "adapted")[-1]
    assert moved["validation_loss"] == pytest.approx(adapted["validation_loss"], rel=0.02)
    muon = results(runs / "muon")
    assert muon[0]["loss"] == want[0]["loss"] and want[-1]["loss"] != muon[-1]["loss"] < muon[0]["loss"]


@pytest.mark.slow
def test_steps_on_two_ranks_are_those_of_transformers_and_adamw_in_one_process(runs):
    given, model = read_settings(runs / "plain"), tiny("qwen3_moe")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0)
    windows = Corpus.load(given.data_to_read).training
    for step, record in enumerate(results(runs / "plain"), 1):
        mean = 0.0
        for row in torch.cat(micro_batches(windows, given, ALONE, given.seed, step)):  # a rank's micro-batch
            outputs = model(row[None, :-1], output_router_logits=True)
            loss = F.cross_entropy(outputs.logits[0], row[1:])
            ((loss + 0.5 * outputs.aux_loss) / 4).backward()
            mean += loss.item() / 4
        assert record["loss"] == pytest.approx(mean, rel=EXACT)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert record["grad_norm"] == pytest.approx(norm.item(), rel=10 * EXACT)
        optimizer.step()
        optimizer.zero_grad()
    assert step == 3


@pytest.mark.slow
def test_a_checkpoint_holds_only_what_its_run_changes(runs, biased):
    def stored(name):
        keys = dcp.FileSystemReader(checkpoints_of(runs / name)[-1]).read_metadata().state_dict_metadata
        return [key for key in keys if key.startswith("run.model.")]

    assert len(stored("adapted")) == 8 and all("lora" in key for key in stored("adapted"))
    assert [key for key in stored("frozen") if "experts" in key] == [
        key for key in stored("whole") if "0.mlp.ex" in key
    ]
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    moved = load_model(runs / "biased").module.get_buffer(name) - made(biased).module.get_buffer(name)
    assert 0 < moved.abs().max() < 0.031


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["model.layers.1.mlp.experts.down_proj", "model.norm.weight", "config"])
def test_a_base_model_that_has_changed_is_refused(runs, base, tmp_path, changed):
    model = tiny("qwen3_moe", "cpu", **({"rms_norm_eps": 0.1} if changed == "config" else {}))
    if changed != "config":
        model.get_parameter(changed).data.view(-1)[-1] += 1
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the base model is not the one that .*step-000003 was trained from"):
        load_model(runs / "adapted", base=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "frozen", "drawn fsdp", "adapted"])
def test_a_loaded_model_has_its_run_s_validation_loss(runs, name):
    assert validation_loss(runs / name) == pytest.approx(
        results(runs / name)[-1]["validation_loss"], rel=0.02 if GPU else 2e-3
    )


def test_the_loss_and_its_gradient_are_transformers_own(base):
    """On the CPU, since in bf16 a token that changes its experts would change a gradient by far more than rounding."""
    model, ids = made(base, "balance.aux_loss=0.5", ranks=Ranks(0, 1, torch.device("cpu"))), tokens(device="cpu")
    theirs = tiny("qwen3_moe", "cpu", router_aux_loss_coef=0.5)
    labels = {"labels": ids[:, :-1], "shift_labels": ids[:, 1:].contiguous()}
    want = theirs(ids[:, :-1], output_router_logits=True, **labels)
    loss = model.loss(ids)
    (loss + want.loss).backward()
    assert error(loss + model.take_aux_loss(), want.loss) < 1e-5
    assert error(loss, F.cross_entropy(want.logits.mT.float(), ids[:, 1:])) < 1e-5
    for name in ("model.layers.0.mlp.gate.weight", "model.layers.1.mlp.experts.down_proj"):
        assert error(model.module.get_parameter(name).grad, theirs.get_parameter(name).grad) < 1e-4


@pytest.mark.slow
def test_compiled_and_checkpointed_blocks_keep_the_auxiliary_loss_s_gradient(base, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda each: compile(each, backend=lambda g, _: graphs.append(g) or g))
    overrides = "balance.aux_loss=5", "model.config.num_hidden_layers=1"
    plain, wrapped = made(base, *overrides), made(base, *overrides)
    Loss(plain)(tokens()).backward()
    distribute(wrapped, settings("compile=true", "activation_checkpointing=true"), ALONE)(tokens()).backward()
    assert graphs and within(EXACT, *([each.grad for each in model.parameters()] for model in (wrapped, plain)))


@pytest.mark.parametrize(
    ("overrides", "aux_loss", "lr"),
    [
        ((), 0, 2e-5),
        (("model.config.output_router_logits=true",), 0.001, 2e-5),
        (("model.config.output_router_logits=true", "balance=none"), 0, 2e-5),
        (("model.adapter_rank=2", "balance=aux_loss"), 0.03, 2e-4),
        (("model.pretrained=false", "optimizer=muon"), 0.001, 4e-4),
    ],
)
def test_the_balancing_and_the_learning_rate_follow_the_model(base, overrides, aux_loss, lr):
    assert made(base, *overrides).aux_loss == aux_loss
    assert settings("model=hf", f"model.name={base}", *overrides).optimizer.lr == lr


def test_fewer_layers_keep_the_first_and_cut_the_config_s_lists(tmp_path):
    whole = tiny("gpt_oss")
    whole.save_pretrained(tmp_path)
    module = made(tmp_path, "model.config.num_hidden_layers=1", "model.config.rope_parameters.rope_theta=9.0").module
    assert module.config.layer_types == whole.config.layer_types[:1]
    assert module.config.rope_parameters == whole.config.rope_parameters | {"rope_theta": 9}
    assert all_same(module.model.layers.parameters(), whole.model.layers[0].parameters())


def test_a_config_within_the_config_is_edited_and_a_vision_tower_stays_untrained(vision):
    changes = "model.config.text_config.num_hidden_layers=1", "model.config.attn_implementation=eager"
    model = made(vision, *changes)
    model.loss(tokens()).backward()
    assert len(model.blocks) == len(model.layers) == 1 and model.module.config._attn_implementation == "eager"
    assert all((each.grad is None) == ("visual" in name) for name, each in model.named_parameters())
    assert {each.dtype for each in made(vision, "model.pretrained=false").parameters()} == {torch.float32}


def test_a_quantized_checkpoint_keeps_its_wide_layers_and_its_config_draws_a_plain_model(tmp_path):
    moedist.hf.convert(stored := tiny("qwen3_moe").bfloat16(), bf16_layers=[0])
    moedist.hf.save_pretrained(stored, tmp_path, "compressed-tensors")
    for overrides in (["recipe=nvfp4"], ["switch.step=2", "switch.recipe=nvfp4"], ["model.frozen=true"]):
        model = made(tmp_path, *overrides)
        assert model.bf16_layers == {model.layers[0]}
    drawn = made(tmp_path, "model.pretrained=false").module
    assert drawn.dtype == drawn.config.dtype == torch.float32 and not hasattr(drawn.config, "quantization_config")


def test_a_family_is_drawn_by_its_name_with_its_ties_and_its_deviation():
    sizes = "hidden_size: 64, intermediate_size: 32, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 64"
    fields = f"model.config={{{sizes}, num_key_value_heads: 2, tie_word_embeddings: true, initializer_range: 0.5}}"
    module = made("mixtral", "model.pretrained=false", "data.tokenizer=bytes", fields).module
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert [each.std().item() for each in moedist.expert_parameters(module)] == pytest.approx([0.5] * 2, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.top_k=2"], "model.top_k cannot go with model=hf"),
        (["model.router.score_function=sigmoid"], "model.router.score_function cannot go with model=hf"),
        (["model.gate._target_=mine.Gate"], "model.gate._target_ cannot go with model=hf"),
        (["model.name=null"], "model=hf needs model.name"),
        (["model.name=/no/such/folder"], "has no config.json"),
        (["model.config.num_hiden_layers=1"], "no field of a Qwen3MoeConfig; use model.config.num_hidden_layers"),
        (["model.config.hidden_size=wide"], "cannot have model.config="),
        (["model.config.router_aux_loss_coef=0.1"], "would be ignored in this run; set balance.aux_loss=0.1"),
        (["model.config.dtype=bfloat16"], "would be ignored; the trainer has model.dtype"),
        (["model.config.hidden_size=64"], "shape"),
        (["model.name=llama", "model.pretrained=false"], "model.name=llama is no MoE"),
        (["model.name=mixtral", "model.pretrained=false"], "has no tokenizer; set data.tokenizer"),
        (["model.name=bart", "model.pretrained=false"], "has no causal language model"),
        (["model.pretrained=false", "model.frozen=true"], "it needs model.pretrained=true"),
        (["model.adapter_alpha=2"], "needs model.adapter_rank"),
        (["model.dtype=bfloat16"], "needs model.adapter_rank"),
        (["model.frozen=true", "optimizer=muon"], "optimizer=muon is for the experts' matrices"),
        (["model.bf16_layers=[2]"], "bf16_layers holds 2"),
        (["balance.z_loss=0.1"], "balance.z_loss=0.1 needs moedist's router"),
        (["balance.capacity_factor=1"], "needs moedist's router"),
        (["balance=bias"], "has no float32 bias to move in the routers of a Qwen3MoeForCausalLM"),
    ],
)
def test_what_would_be_ignored_or_cannot_work_is_refused(base, overrides, message):
    with pytest.raises(ValueError, match=message):
        made(base, *overrides)


def test_what_does_not_suit_the_model_is_refused(base, biased):
    with pytest.raises(ValueError, match=f"the data has a vocabulary of 256, and {base} only 64"):
        made(base, vocab_size=256)
    with pytest.raises(ValueError, match=r"the 4 experts of .* cannot be sharded over 3 ranks"):
        made(base, ranks=Ranks(0, 3, BEST_DEVICE))
    with pytest.raises(ValueError, match="transformers has none for a Glm4MoeForCausalLM; use balance=bias"):
        made(biased, "balance=aux_loss")
    with pytest.raises(ValueError, match=r"model\.frozen needs model=hf"):
        settings("model=small", "model.frozen=true")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "frozen", "drawn expert", "adapted"])
def test_a_plain_export_is_the_run_s_model_in_stock_transformers(runs, base, tmp_path, name):
    export.main([str(runs / name), str(tmp_path)])
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), load_model(runs / name, device="cpu")
    moedist.set_recipe(model, "bf16")
    ids = tokens(device="cpu")  # in float32, where no token changes its experts
    assert error(stock(ids).logits, model(ids)) < 1e-5
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer("quick fox").input_ids == [3, 5] and tokenizer.chat_template == TEMPLATE
    assert stock.generation_config.eos_token_id == [tokenizer.eos_token_id]


@pytest.mark.slow
def test_a_model_drawn_for_another_tokenizer_is_exported_with_that_one_s_special_tokens(runs, tmp_path):
    export.main([str(runs / "bytes"), str(tmp_path)])
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for config in (stock.config, stock.generation_config):
        assert (config.eos_token_id, config.pad_token_id, config.bos_token_id) == (0, None, None)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), [("wide adapted", "plain"), ("whole", "compressed-tensors")])
def test_the_dtype_is_that_of_all_weights_that_are_written_unquantized(runs, tmp_path, name, format):
    from safetensors.torch import load_file

    export.main([str(runs / name), str(tmp_path), "--format", format, "--dtype", "bfloat16"])
    stored = [item for file in tmp_path.glob("*.safetensors") for item in load_file(file).items()]
    assert {value.dtype for key, value in stored if key.endswith(".weight")} == {torch.bfloat16}


@pytest.mark.slow
def test_a_model_with_a_vision_tower_is_exported_with_its_processor(runs, tmp_path):
    export.main([str(runs / "vision"), str(tmp_path)])
    assert [each.name for each in tmp_path.glob("*processor*")] == ["preprocessor_config.json"]
    assert (tmp_path / "preprocessor_config.json").read_text() == '{"patch_size": 2}'


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--format modelopt --calibrate 1", "--format compressed-tensors --dtype bfloat16"])
def test_a_quantized_export_holds_the_codes_that_the_run_multiplied(runs, tmp_path, flags):
    export.main([str(runs / "whole"), str(tmp_path), *flags.split()])
    name = "model.layers.0.mlp.experts.down_proj"
    want = moedist.quant.quantize(
        load_model(runs / "whole").module.get_parameter(name).detach(), "nvfp4", outer="group"
    )
    assert error(moedist.hf.from_pretrained(tmp_path, dtype="float32").get_parameter(name), want.dequantize()) < 1e-6
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any("input_scale" in key for key in stored) == ("--calibrate" in flags)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == (
        "bfloat16" if "dtype" in flags else "float32"
    )


@pytest.mark.slow
def test_exported_adapters_give_the_run_s_logits_and_load_in_peft(runs, base, tmp_path):
    export.main([str(runs / "adapted"), str(tmp_path), "--adapters", "peft"])
    model = moedist.hf.from_pretrained(base, frozen=True, device=BEST_DEVICE)
    before = model(tokens()).logits
    moedist.hf.load_adapters(model, tmp_path)
    assert error(model(tokens()).logits, want := load_model(runs / "adapted").module(tokens()).logits) < 1e-6
    assert error(before, want) > 0.1
    stock = pytest.importorskip("peft", "0.22").PeftModel.from_pretrained(tiny("qwen3_moe"), tmp_path)
    assert error(stock(tokens()).logits, want) < error(tiny("qwen3_moe")(tokens()).logits, want)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("whole", "--adapters peft", "is for a run with model.adapter_rank"),
        ("whole", "--calibrate 1", "needs --format compressed-tensors or modelopt"),
        ("whole", "--format gpt-oss", "cannot hold"),
        ("plain", "--format modelopt", "(?s)name one as `recipe`.* a recipe as --recipe"),
        ("adapted", "--adapters peft --format modelopt", "--format is for weights"),
        ("biased", "--adapters peft", "has moved the routers' biases"),
    ],
)
def test_an_export_that_cannot_work_is_refused_and_writes_nothing(runs, base, tmp_path, name, flags, message):
    with pytest.raises(SystemExit, match=message):
        export.main([str(runs / name), str(tmp_path), *flags.split()])
    assert not list(tmp_path.iterdir())
    with pytest.raises(SystemExit, match="is not an empty folder"):
        export.main([str(runs / name), str(base)])


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["step-000009", "step-000003/export"])
def test_an_export_never_goes_among_the_checkpoints(runs, inside):
    with pytest.raises(SystemExit, match="which the trainer reads and prunes"):
        export.main([str(runs / "whole"), str(output := runs / "whole" / "checkpoints" / inside)])
    assert not output.exists()


def test_the_export_has_every_format_of_save_pretrained(base, tmp_path):
    with pytest.raises(ValueError, match=f"None, {', '.join(map(repr, export.FORMATS))}$"):
        moedist.hf.save_pretrained(made(base).module, tmp_path, "another")


@pytest.mark.slow
def test_generating_follows_the_model_s_logits_within_the_tokenizer_s_vocabulary(runs, base, capsys):
    def printed(*arguments):
        generate.main([str(runs / "drawn expert"), *arguments])
        return capsys.readouterr().out.strip()

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), load_model(runs / "drawn expert", device="cpu")
    ids = tokenizer("quick fox . the").input_ids
    while len(ids) < 7 and ids[-1] != tokenizer.eos_token_id:
        ids.append(model(torch.tensor([ids]))[0, -1, : len(tokenizer)].argmax().item())
    greedy = "--tokens", "3", "--temperature", "0", "--device", "cpu"  # bf16 may break a near tie either way
    assert printed("quick fox . the", *greedy) == tokenizer.decode(ids, skip_special_tokens=True)
    assert printed("quick fox", "--chat", *greedy) == tokenizer.decode(ids[4:], skip_special_tokens=True)
    assert printed("the", "--seed", "1") == printed("the", "--seed", "1") != printed("the", "--seed", "2")

"""Tiny transformers models in folders, with a tokenizer, and training on them within this process or its ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from moedist.train import load_model, loop
from moedist.train.data.corpus import Corpus, micro_batches
from moedist.train.ranks import Ranks
from moedist.train.settings.settings_file import read_settings
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, GPU
from tests.train.runs import settings

TEXT = "the quick brown fox jumps over the lazy dog . " * 100
SHORT = "steps=3", "log_every=1", "data.batch_size=4", "data.sequence_length=16", "data.validation_batches=1"
SHORT += "optimizer.warmup_steps=1", "checkpoint.every=2"
TEMPLATE = "{% for turn in messages %}{{ turn.content }} . {% endfor %}the"


def save_base(folder, family="qwen3_moe", **fields):
    import tokenizers

    from tests.hf.models import tiny, transformers

    tiny(family, "cpu", **fields).save_pretrained(folder)
    words = {word: number for number, word in enumerate(["<unk>", "<end>", *dict.fromkeys(TEXT.split())])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", unk_token="<unk>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def own_ranks():
    return Ranks(dist.get_rank(), dist.get_world_size(), torch.device("cuda", 0) if GPU else torch.device("cpu"))


def _train_each(_, folder, jobs):
    problems = {}
    for name, overrides in jobs.items():
        (folder / name).mkdir(exist_ok=True)
        try:
            loop.train(settings(*overrides), folder / name, own_ranks())
        except (loop.Stop, ValueError) as error:
            problems[name] = str(error)
    return problems


def train_each(count, folder, jobs):
    """Train each job, a list of overrides, in the folder of its name and on shared ranks. Return the refusals."""
    (folder / "text").write_text(TEXT)
    given = {
        name: job if job[0].startswith("resume=") else (*SHORT, f"data.path={folder / 'text'}", *job)
        for name, job in jobs.items()
    }
    return on_ranks(count, _train_each, folder, given)[0]


def resuming(run, *overrides):
    return f"resume={run}/checkpoints/step-000002", *overrides


@torch.no_grad()
def validation_loss(run):
    """Compute a run's validation loss from the logits of its loaded model."""
    given = read_settings(run)
    held_out = Corpus.load(given.data_to_read).validation
    batch = torch.cat(micro_batches(held_out, given, Ranks(0, 1, BEST_DEVICE), 0))
    return F.cross_entropy(load_model(run)(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten()).item()

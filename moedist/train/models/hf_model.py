"""A model of transformers in the trainer: pretrained or drawn from its config, and perhaps frozen or adapted."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_parameter_registration_hook

from moedist import hf
from moedist.experts.state import expert_layers, state_of
from moedist.model.adapting import add_adapters
from moedist.model.routers import named_blocks
from moedist.model.routing_bias import NAMES as BIAS_NAMES
from moedist.model.routing_bias import biases_of
from moedist.parallel import shard_experts
from moedist.recipe import Recipe
from moedist.runtime.shards import held_by_rank, local_values
from moedist.train.models.base_weights import fingerprint
from moedist.train.models.causal_lm import CausalLM, autocast, cross_entropy
from moedist.train.models.hf_config import is_family, read_config, stored_fields
from moedist.train.ranks import Ranks
from moedist.train.settings.model import HfModelSettings
from moedist.train.settings.schema import flatten


class Transformers(CausalLM):
    """aux_loss: the coefficient of the family's own auxiliary loss, or 0."""

    def __init__(self, module: Any, bf16_layers: list[nn.Module], settings: HfModelSettings):
        super().__init__(module, expert_layers(module), bf16_layers, settings.balance.bias_update_rate)
        self.settings, self.class_name, text = settings, type(module).__name__, module.config.get_text_config()
        self._asks_for_logits = getattr(text, "output_router_logits", False)
        takes_own = bool(settings.own_aux_loss) and (self._asks_for_logits or not settings.pretrained)
        self.aux_loss = settings.balance.aux_loss or (getattr(text, "router_aux_loss_coef", 0) or 0) * takes_own
        self._aux_losses: list[Tensor] = []

    def outputs(self, ids: Tensor, balancing: bool) -> Any:
        options = {"output_router_logits": balancing} if balancing or self._asks_for_logits else {}
        with autocast(ids):
            outputs = self.module(input_ids=ids, use_cache=False, return_dict=True, **options)
        if outputs.logits.shape[:-1] != ids.shape:  # as a diffusion model's, which are those of its canvas
            raise ValueError(f"a {self.class_name} gives no logits for each token, so it is no causal language model")
        return outputs

    def forward(self, ids: Tensor) -> Tensor:
        return self.outputs(ids, False).logits

    def loss(self, batch: Tensor) -> Tensor:
        outputs = self.outputs(batch[:, :-1], balancing := bool(self.aux_loss) and self.training)
        loss = cross_entropy(outputs.logits, batch)
        if not balancing:
            return loss
        term = self.aux_loss * outputs.aux_loss.float()
        self._aux_losses.append(term.detach())
        return loss + (term - term.detach())

    def take_aux_loss(self) -> Tensor | None:
        terms, self._aux_losses = self._aux_losses, []
        return torch.stack(terms).mean() if terms else None

    def untrained(self) -> set[str]:
        if self.settings.trains_experts:
            return set()
        packed, named = self.packed_parameters(), self.module.named_parameters(remove_duplicate=False)
        fixed = {name for name, each in named if not each.requires_grad and each not in packed}
        return {name for name in fixed if not name.endswith(BIAS_NAMES)}  # a bias update moves those

    def describe(self) -> str:
        settings = self.settings
        parts = [f"{self.class_name} {'from' if settings.pretrained else 'drawn for'} {settings.name}"]
        parts += ["frozen experts"] * settings.frozen
        parts += [f"adapters of rank {settings.adapter_rank}"] * bool(settings.adapter_rank)
        parts += [f"auxiliary loss × {self.aux_loss:g}" if self.aux_loss else "no auxiliary loss"]
        return f"{', '.join(parts)}\n{super().describe()}"

    def wrap_blocks(self, compiled: bool, checkpointed: bool) -> None:
        if checkpointed and not self.module.supports_gradient_checkpointing:
            raise ValueError(f"activation_checkpointing=true is not supported by transformers for a {self.class_name}")
        super().wrap_blocks(compiled, checkpointed)


def check_config(settings: HfModelSettings, holders: int, tokenizer: str | None) -> None:
    """Refuse all that the config alone shows, before any data is read. `holders` is how many ranks share a layer."""
    config = read_config(settings)
    with torch.device("meta"):
        outline = _model_class(settings, config)(config)
    try:
        hf.convert(outline, "bf16")
    except ValueError as error:
        raise ValueError(f"model.name={settings.name} is no MoE that moedist can train: {error}") from None
    for experts in {state_of(layer).config.num_experts for layer in expert_layers(outline)}:
        if experts % holders:
            raise ValueError(
                f"the {experts} experts of {settings.name} cannot be sharded over {holders} ranks; change the number "
                "of ranks or parallel.replicas, or use parallel=replicated"
            )
    if not tokenizer and is_family(settings):
        raise ValueError(f"model.name={settings.name} is a family, which has no tokenizer; set data.tokenizer")


def make_transformers(
    settings: HfModelSettings, recipe: Recipe, vocab_size: int, ranks: Ranks, mesh: DeviceMesh | None,
    bf16_experts: bool,
) -> Transformers:  # fmt: skip
    """Load or draw the model, converted to `recipe`. No rank holds another's experts at any time."""
    config = read_config(settings)
    if vocab_size > (size := config.get_text_config().vocab_size):
        advice = "use the model's own tokenizer" + ", or set model.config.vocab_size" * (not settings.pretrained)
        raise ValueError(f"the data has a vocabulary of {vocab_size}, and {settings.name} only {size}; {advice}")
    kind, exchange = _model_class(settings, config), settings.exchange
    if settings.pretrained:
        with _without_bars() if ranks.rank or not sys.stderr.isatty() else contextlib.nullcontext():
            module = hf.from_pretrained(
                str(settings.name), recipe, mesh=mesh, device=ranks.device, dtype=settings.dtype, model_class=kind,
                config=config, frozen=settings.frozen, bf16_layers=settings.bf16_layers or None, exchange=exchange,
            )  # fmt: skip
    else:
        module = _without_experts(lambda: kind(copy.deepcopy(config)))
        hf.convert(module, recipe, bf16_layers=settings.bf16_layers, exchange=exchange)
        if mesh is not None:
            shard_experts(module, mesh)
        _draw_experts(module, ranks.device)
    layers = expert_layers(module.to(ranks.device))
    for layer in layers if bf16_experts else ():
        layer.bfloat16()
    states = {layer: state_of(layer) for layer in layers}
    wide = [layer for layer, state in states.items() if not state.frozen and not state.recipe.quantized]
    if settings.adapter_rank:
        add_adapters(module, settings.adapter_rank, settings.adapter_alpha)
    model = Transformers(module, wide, settings)
    model.base_fingerprint = fingerprint(module, stored_fields(settings), model.untrained(), ranks)
    _check_balancing(model, ranks.device)
    return model


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    """Keep transformers' progress bars out of a log."""
    with contextlib.ExitStack() as scope:
        if transformers.logging.is_progress_bar_enabled():
            scope.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield


def _model_class(settings: HfModelSettings, config: Any) -> Any:
    """Take the class that the config names, so that an export is the same kind of model, or else its family's."""
    named = [getattr(transformers, name, None) for name in config.architectures or []]
    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    named += [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    for kind in filter(None, named):
        if isinstance(config, kind.config_class) and kind.can_generate() and not config.is_encoder_decoder:
            return kind
    raise ValueError(
        f"transformers has no causal language model for the {type(config).__name__} of model.name={settings.name}"
    )


def _without_experts(construct: Callable[[], Any]) -> Any:
    """Construct a model on the CPU as transformers draws it, but with its experts on the meta device."""
    with torch.device("meta"):
        hf.convert(outline := construct(), "bf16")
    kinds = {type(layer) for layer in expert_layers(outline)}

    def keep_empty(module: nn.Module, _: str, parameter: nn.Parameter) -> nn.Parameter | None:
        moves = type(module) in kinds and not parameter.is_meta
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad) if moves else None

    with register_module_parameter_registration_hook(keep_empty):  # type: ignore[arg-type]
        return construct()


@torch.no_grad()
def _draw_experts(model: Any, device: torch.device) -> None:
    """Draw the experts as transformers does. Each rank draws every matrix and keeps its own, so a seed decides all."""
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    made: dict[Tensor, nn.Parameter] = {}
    for layer in expert_layers(model):
        for name, empty in list(layer.named_parameters()):
            if empty not in made:  # tied experts stay tied
                made[empty] = nn.Parameter(torch.zeros_like(empty, device=device), empty.requires_grad)
                local, held = local_values(made[empty]), held_by_rank(empty)[0]
                for index in range(len(empty)) if empty.ndim == 3 else ():
                    matrix = local.new_empty(empty.shape[1:]).normal_(std=deviation)
                    if held.start <= index < held.stop:
                        local[index - held.start] = matrix
            layer.register_parameter(name, made[empty])


def _check_balancing(model: Transformers, device: torch.device) -> None:
    """Only a forward shows whether a family has an auxiliary loss. One that a config asks for in vain is dropped."""
    balance, name = model.settings.balance, model.class_name
    try:
        has_bias = bool(biases_of(named_blocks(model.module)))
    except ValueError as error:
        if balance.bias_update_rate:
            raise ValueError(
                f"balance.bias_update_rate={balance.bias_update_rate} has no float32 bias to move in the routers of a "
                f"{name}; use balance=aux_loss or balance=none"
            ) from error
        has_bias = False
    if model.aux_loss:
        with torch.no_grad():
            outputs = model.eval().outputs(torch.zeros(1, 2, dtype=torch.long, device=device), True)
        if not isinstance(getattr(outputs, "aux_loss", None), Tensor):
            if balance.aux_loss:
                raise ValueError(
                    f"balance.aux_loss={balance.aux_loss} takes the family's own loss, and transformers has none for "
                    f"a {name}; use balance={'bias' if has_bias else 'none'}"
                )
            model.aux_loss = 0.0
    for key, value in flatten(model.settings.config or {}, "model.config.").items():
        if key.endswith(".router_aux_loss_coef") and value != model.aux_loss:
            raise ValueError(f"{key}={value} would be ignored in this run; set balance.aux_loss={value} instead")

"""Builds each encoder's stages. A stage has only the settings that it uses, so runs share it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray_fair.core.configuration import Configuration
from ray_fair.core.costs import FLOAT_BYTES, Cost
from ray_fair.core.errors import InputError
from ray_fair.core.stages import Stage
from ray_fair.link.decoders.catalog import DECODERS
from ray_fair.link.decoders.params import ConvolutionParams
from ray_fair.link.lm.params import TunedParams
from ray_fair.link.lm.resolution import LanguageModelSource, resolve_model

STAGE_VERSIONS = {
    "vanilla": 1,
    "frozen_layers": 1,
    "oracle": 1,
    "reference": 1,
    "anpo": 2,
    "glem": 1,
}
"""Increment a stage's version when its results change, which also invalidates its descendants."""

_ENTRIES = {
    "vanilla": "ray_fair.link.encoders.pretrained:compute_embeddings",
    "frozen_layers": "ray_fair.link.encoders.pretrained:compute_frozen_states",
    "oracle": "ray_fair.link.encoders.oracle:train_oracle",
    "reference": "ray_fair.link.encoders.fsed:train_reference",
    "anpo": "ray_fair.link.encoders.anpo:train_anpo",
    "glem": "ray_fair.link.encoders.glem:train_student",
    "glem_teacher": "ray_fair.link.encoders.glem:train_teacher",
}
_TOKENS_PER_WORD = 1.4
_MAX_FROZEN_STATE_BYTES = 2 << 30
_FLOPS_PER_CORE = 1e11
_TRAINING_EDGE_FRACTION = 0.7


@dataclass(frozen=True)
class EncoderStageBuilder:
    """Builds the language-model stages of one configuration, split and seed.

    Raises:
        InputError: If the dataset has no texts, or a parameter exceeds the model's limit.
    """

    configuration: Configuration
    split_seed: int
    seed: int

    def __post_init__(self) -> None:
        if not self.configuration.dataset_stats.has_text:
            raise InputError(
                f"encoder: {self.configuration.choices['encoder'].name} reads texts, and dataset "
                f"{self.configuration.dataset} has none. Give it a text column, or use shallow."
            )
        params, source = self._params, self._source
        limits = {"max_length": source.max_token_count, "train_layers": source.layer_count}
        for name, limit in limits.items():
            if limit and (value := getattr(params, name, None) or 0) > limit:
                raise InputError(
                    f"encoder.{name}: {value} exceeds the limit of {params.lm}. "
                    f"Set it to {limit} or less."
                )

    def build_vanilla(self) -> Stage:
        return self._build_inference_stage("vanilla", self._source.layer_count)

    def build_oracle(self) -> Stage:
        return self._build_tuning_stage(
            "oracle", {}, lr=self._params.lr, epochs=self._params.epochs
        )

    def build_reference(self) -> Stage:
        params, parents = self._params, {"oracle": self.build_oracle()}
        return self._build_tuning_stage(
            "reference", parents, lr=params.lr, epochs=params.epochs, gamma=params.gamma
        )

    def build_anpo(self, reference: Stage) -> Stage:
        params = self._params
        return self._build_tuning_stage(
            "anpo",
            {"reference": reference},
            lr=params.anpo_lr or params.lr,
            epochs=params.anpo_epochs or params.epochs,
            evals=params.anpo_evals,
            beta=params.beta,
            penalty=params.lambda_,
        )

    def build_glem(self) -> Stage:
        params, stage = self._params, self.build_oracle()
        for round_number in range(1, params.rounds + 1):
            stage = self._build_tuning_stage(
                "glem",
                {"start": stage, "teacher": self._build_teacher(stage, round_number)},
                lr=params.glem_lr or params.lr,
                epochs=1,
                alpha=params.alpha,
                number=round_number,
            )
        return stage

    def _build_teacher(self, start: Stage, round_number: int) -> Stage:
        params = self._params
        return Stage(
            name="glem_teacher",
            entry=_ENTRIES["glem_teacher"],
            version=f"{STAGE_VERSIONS['glem']}.{DECODERS['gcn'].version}",
            settings={
                "params": ConvolutionParams.model_validate({"epochs": params.teacher_epochs}),
                "pool": params.pool,
                # The first round's GCN trains on the true labels only.
                "alpha": params.alpha if round_number > 1 else 0.0,
                "number": round_number,
                **self._sampling_settings,
            },
            parents={"data": self.configuration.data, "start": start},
        )

    def _build_inference_stage(self, name: str, layer_count: int, **settings: Any) -> Stage:
        params, source, node_count = (
            self._params,
            self._source,
            self.configuration.dataset_stats.nodes,
        )
        row_count = node_count * (self._tokens_per_text if name == "frozen_layers" else 1)
        return Stage(
            name=name,
            entry=_ENTRIES[name],
            version=STAGE_VERSIONS[name],
            settings={
                "lm": source.identity,
                "max_length": params.max_length,
                "precision": params.precision,
                **settings,
            },
            parents={"data": self.configuration.data},
            hints={"lm_source": source},
            cost=self._estimate_cost(node_count, layer_count, row_count * source.hidden_size),
        )

    def _build_tuning_stage(self, name: str, parents: dict[str, Stage], **settings: Any) -> Stage:
        params, source, stats = self._params, self._source, self.configuration.dataset_stats
        parents = {"data": self.configuration.data, **parents}
        tuned_layer_count = params.train_layers or source.layer_count
        frozen_layer_count = source.layer_count - tuned_layer_count
        state_bytes = FLOAT_BYTES * stats.nodes * self._tokens_per_text * source.hidden_size
        if frozen_layer_count and source.family and state_bytes <= _MAX_FROZEN_STATE_BYTES:
            parents["frozen_layers"] = self._build_inference_stage(
                "frozen_layers", frozen_layer_count, depth=frozen_layer_count
            )
            frozen_layer_count = 0
        # An epoch encodes both endpoints of each training edge and of as many non-edges.
        text_count = settings["epochs"] * 4 * _TRAINING_EDGE_FRACTION * stats.edges
        is_fully_tuned = params.tuning == "full"
        layer_pass_count = frozen_layer_count + tuned_layer_count * (3 if is_fully_tuned else 2)
        # A later run may start from any stage but ANPO's, whichever run computes it first.
        keeps_weights = name != "anpo"
        stored_float_count = stats.nodes * source.hidden_size
        if is_fully_tuned and keeps_weights:
            stored_float_count += self._weights_per_layer * tuned_layer_count
        tuning_values = {key: getattr(params, key) for key in TunedParams.model_fields}
        return Stage(
            name=name,
            entry=_ENTRIES[name],
            version=STAGE_VERSIONS[name],
            settings={
                "lm": source.identity,
                "params": TunedParams.model_construct(**tuning_values),
                **self._sampling_settings,
                **settings,
            },
            parents=parents,
            hints={"lm_source": source, "checkpointing": params.gradient_checkpointing},
            fine_tunes=True,
            keeps_weights=keeps_weights,
            cost=self._estimate_cost(text_count, layer_pass_count, stored_float_count),
        )

    def _estimate_cost(
        self, text_count: float, layer_pass_count: int, stored_float_count: float
    ) -> Cost:
        flops = 2 * self._weights_per_layer * layer_pass_count * text_count * self._tokens_per_text
        return Cost(
            seconds=flops / _FLOPS_PER_CORE,
            # A lower bound: half-precision weights, without gradients or optimizer state.
            memory=2 * self._weights_per_layer * self._source.layer_count,
            disk=int(FLOAT_BYTES * stored_float_count),
        )

    @property
    def _params(self) -> Any:
        return self.configuration.choices["encoder"].params

    @cached_property
    def _source(self) -> LanguageModelSource:
        return resolve_model(self._params.lm)

    @property
    def _sampling_settings(self) -> dict[str, Any]:
        """The settings that determine a stage's training pairs."""
        protocol = self.configuration.protocol
        return {"protocol": protocol, "split_seed": self.split_seed, "seed": self.seed}

    @property
    def _tokens_per_text(self) -> float:
        stats = self.configuration.dataset_stats
        return min(_TOKENS_PER_WORD * stats.tokens / stats.nodes + 2, self._params.max_length)

    @property
    def _weights_per_layer(self) -> int:
        return 12 * self._source.hidden_size**2

"""Rotary positions: the many spellings in a config, and the angles that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.rotary import Angles, rotate


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None  # the factor on cos and sin, in place of the mscales' ratio
    truncate: bool = True

    def growth(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    @property
    def magnitude(self) -> float:
        return self.attention_factor or self.growth(self.mscale) / self.growth(self.mscale_all_dim)

    def scale_frequencies(self, frequencies: Tensor, theta: float) -> Tensor:
        """Scale the frequencies.

        High frequencies stay, low ones are divided by `factor`, and a linear ramp joins the two.
        """
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (turns * 2 * math.pi)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        slow = ((torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
        return frequencies / self.factor * slow + frequencies * (1 - slow)


@dataclass(frozen=True)
class Llama3:
    factor: float
    original_length: int
    low_freq_factor: float
    high_freq_factor: float
    magnitude: float = 1.0

    def scale_frequencies(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = self.original_length * frequencies / (2 * math.pi)
        fast = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return frequencies / self.factor * (1 - fast) + frequencies * fast


@dataclass(frozen=True)
class LongRope:
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]  # for sequences longer than `original_length`
    original_length: int
    magnitude: float

    def scale_frequencies(self, frequencies: Tensor, theta: float) -> Tensor:
        return frequencies / torch.tensor([self.short_factor, self.long_factor], device="cpu")


@dataclass(frozen=True)
class QueryScaling:
    """Mistral's `llama_4_scaling`: queries grow by a step after every `length` positions."""

    beta: float
    length: int

    def at(self, positions: Tensor) -> Tensor:
        return 1 + self.beta * (positions // self.length).float().log1p()


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    scaling: Yarn | Llama3 | LongRope | None = None
    query_scaling: QueryScaling | None = None

    @property
    def mla_softmax_factor(self) -> float:
        """The factor by which YaRN multiplies the softmax scale of an MLA layer."""
        return (
            self.scaling.growth(self.scaling.mscale_all_dim) ** 2 if isinstance(self.scaling, Yarn) else 1.0
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "RopeConfig":
        """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`; `rope_scaling` wins."""
        section = config.get("rope_scaling") or config.get("rope_parameters") or {}
        given = {key: value for key, value in section.items() if value is not None}
        if given.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
            raise UserError("partial_rotary_factor other than 1 is not supported")
        return cls(cls.theta_of(config), _read_scaling(given, config), _read_query_scaling(config))

    @staticmethod
    def theta_of(config: Mapping[str, Any]) -> float:
        modern = config.get("rope_parameters") or {}
        places = (config.get("rope_scaling") or modern, config, modern)
        return float(next((place["rope_theta"] for place in places if place.get("rope_theta")), 10000))


def _read_query_scaling(config: Mapping[str, Any]) -> QueryScaling | None:
    given = config.get("llama_4_scaling")
    if not given or not given["beta"]:
        return None
    if given["original_max_position_embeddings"] < 1:
        raise ValueError(f"llama_4_scaling is {dict(given)}")
    return QueryScaling(float(given["beta"]), int(given["original_max_position_embeddings"]))


def _read_scaling(given: Mapping[str, Any], config: Mapping[str, Any]) -> Yarn | Llama3 | LongRope | None:
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind == "default":
        return None
    if kind not in ("yarn", "deepseek_yarn", "llama3", "longrope"):
        raise UserError(f"the RoPE type {kind} is not supported (default, yarn, llama3 and longrope are)")
    key = "original_max_position_embeddings"
    original = int(given.get(key) or config.get(key) or config["max_position_embeddings"])
    factor = float(given.get("factor") or config["max_position_embeddings"] / original)
    if kind == "llama3":
        return Llama3(factor, original, given["low_freq_factor"], given["high_freq_factor"])
    if kind == "longrope":
        implied = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        short = tuple(given["short_factor"])
        long = tuple(given["long_factor"])
        return LongRope(short, long, original, given.get("attention_factor", implied))
    optional = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
    return Yarn(factor, original, **{name: given[name] for name in optional if name in given})


@dataclass(frozen=True)
class Rotation:
    """The angles of some tokens. `cos` and `sin` are [..., tokens, 1, width], to broadcast over heads."""

    cos: Tensor
    sin: Tensor  # negated on the first member of each pair
    interleaved: bool
    query_scale: Tensor | None = None  # [..., tokens, 1, 1]: the factor of `QueryScaling`

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate the last numbers of each head; in MLA those before them carry no position."""
        return rotate(x, *self.angles)

    @property
    def angles(self) -> Angles:
        return self.cos, self.sin, self.interleaved

    def scale_queries(self, queries: Tensor) -> Tensor:
        return queries if self.query_scale is None else (queries * self.query_scale).to(queries.dtype)

    def to(self, device: torch.device) -> "Rotation":
        scale = None if self.query_scale is None else self.query_scale.to(device)
        return Rotation(self.cos.to(device), self.sin.to(device), self.interleaved, scale)


class Rope(nn.Module):
    """Rotary embeddings.

    `interleaved` pairs neighbours, as MLA does; otherwise i pairs with i + width / 2, as in Llama.
    """

    frequency_bits: Tensor

    def __init__(self, config: RopeConfig, width: int, interleaved: bool) -> None:
        super().__init__()
        self.scaling = config.scaling
        self.query_scaling = config.query_scaling
        self.interleaved = interleaved
        frequencies = 1 / config.theta ** (torch.arange(0, width, 2, device="cpu").float() / width)
        if config.scaling:
            frequencies = config.scaling.scale_frequencies(frequencies, config.theta)
        signed = torch.stack([-frequencies, frequencies], -1 if interleaved else -2).flatten(-2)
        # Held as integers, so that casting a model to bfloat16 cannot round the frequencies.
        self.register_buffer("frequency_bits", signed.view(torch.int32), persistent=False)

    @property
    def pair_frequencies(self) -> Tensor:
        """The radians that each pair turns for one position, [width / 2]. It needs `interleaved` pairs."""
        assert self.interleaved
        return self.frequency_bits.view(torch.float32)[..., 1::2]

    @property
    def magnitude(self) -> float:
        """The factor by which the scaling lengthens every rotated pair."""
        return self.scaling.magnitude if self.scaling else 1

    def forward(self, positions: Tensor, lengths: Tensor | None = None) -> Rotation:
        """Return the rotation at these positions.

        `lengths` is the length of each token's whole sequence, by which longrope picks its factors.
        """
        frequencies = self.frequency_bits.view(torch.float32)
        if isinstance(self.scaling, LongRope):
            long = (positions + 1 if lengths is None else lengths) > self.scaling.original_length
            frequencies = torch.where(long[..., None], frequencies[1], frequencies[0])
        angles = (positions[..., None] * frequencies).unsqueeze(-2)
        cos = angles.cos()
        sin = angles.sin()
        if self.magnitude != 1:
            cos = cos * self.magnitude
            sin = sin * self.magnitude
        scale = self.query_scaling.at(positions)[..., None, None] if self.query_scaling else None
        return Rotation(cos, sin, self.interleaved, scale)

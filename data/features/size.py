"""What features take on a disk."""

from dataclasses import dataclass

from eagle3_mla.model.devices import DTYPES

TOKEN_BYTES = 4 + 1  # its id and its mask


@dataclass(frozen=True)
class FeatureSize:
    """The bytes that a store takes for each token, and on top for each label or image vector."""

    per_token: int
    per_label: int

    @classmethod
    def of(cls, hidden_size: int, aux_layers: int, dtype: str, fp8_aux: bool) -> "FeatureSize":
        state = hidden_size * DTYPES[dtype].itemsize
        return cls(TOKEN_BYTES + aux_layers * (hidden_size + 4 if fp8_aux else state), state)

    def total(self, tokens: float, labels: float, shared: float = 0, vectors: float = 0) -> float:
        """Return the bytes of these tokens and labels.

        `shared` of the tokens have no aux states of their own. `vectors` counts the image positions among
        the others.
        """
        return (tokens - shared) * self.per_token + shared * TOKEN_BYTES + (labels + vectors) * self.per_label

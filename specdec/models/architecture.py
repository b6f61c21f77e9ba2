"""What a network is made of. A model family is one choice of these fields."""

from dataclasses import dataclass, fields, replace
from typing import Any

from specdec.errors import SpecDecError, unknown

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
POSITIONS = ("sinusoidal", "sinusoidal_marian", "learned", "relative")
_MAY_BE_ZERO = ("position_offset", "encoder_layers", "mask_token")


@dataclass(frozen=True)
class Architecture:
    """The defaults are Transformer base, the paper's verifier."""

    vocab_size: int
    width: int = 512
    heads: int = 8
    feed_forward: int = 2048
    encoder_layers: int = 6  # none in a decoder-only model, which reads its source as a prompt
    decoder_layers: int = 6
    head_width: int | None = None  # width / heads unless given
    decoder_heads: int | None = None  # as in the encoder unless given
    decoder_feed_forward: int | None = None

    activation: str = "relu"
    gated: bool = False
    bias: bool = True
    pre_norm: bool = False  # normalise each sublayer's input, and the stack's output
    rms_norm: bool = False
    norm_epsilon: float = 1e-5
    scale_attention: bool = True

    positions: str = "sinusoidal"
    max_positions: int = 1024  # the longest source, and the longest target
    position_offset: int = 2  # the table's row for the first token, as in fairseq and BART
    relative_buckets: int = 32
    relative_distance: int = 128

    scale_embedding: bool = True
    embedding_norm: bool = False
    tied_output: bool = True
    output_bias: bool = False
    output_scale: float = 1.0

    dropout: float = 0.1  # on each sublayer's output
    embedding_dropout: float = 0.1

    # The Spec-Drafter's own. A network with no `block_size` is autoregressive.
    block_size: int | None = None
    copy_source: bool = False  # a mask's input is an attention over the source's embeddings
    positions_every_layer: bool = False
    block_positions: bool = False  # each token also learns how far it stands from the first mask
    shifted: bool = False  # each position reads the token before its own, as in the verifier whose layers it inherits
    mask_token: int = 3  # the unknown word; this is its id in specdec's vocabularies and in fairseq's

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "Architecture":
        """From a config's `model` keys, where `None` asks for the default."""
        names = [field.name for field in fields(cls)]
        for name in options:
            if name not in names:
                raise unknown("model key", name, names)
        if options.get("encoder_layers") == 0:
            raise SpecDecError("model.encoder_layers is 0, and training needs an encoder. Make it a positive number.")
        return cls(**{name: value for name, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float if field.type is float else field.type):  # type: ignore[arg-type]
                raise SpecDecError(f"model.{field.name} cannot be {value!r}. Give it a value of the right type.")
            if field.type in (int, int | None) and value is not None and value < (field.name not in _MAY_BE_ZERO):
                raise SpecDecError(f"model.{field.name} is {value}. Make it a positive number.")
        if self.activation not in ACTIVATIONS:
            raise unknown("activation", self.activation, ACTIVATIONS)
        if self.positions not in POSITIONS:
            raise unknown("kind of positions", self.positions, POSITIONS)
        if self.head_width is None and any(self.width % n for n in (self.heads, self.decoder_heads or 1)):
            raise SpecDecError(f"model.width ({self.width}) must be a multiple of the number of heads.")
        if not (0 <= self.dropout < 1 and 0 <= self.embedding_dropout < 1):
            raise SpecDecError("model.dropout and model.embedding_dropout must be at least 0 and below 1.")
        if self.positions == "relative" and (self.copy_source or self.positions_every_layer):
            raise SpecDecError("model.copy_source and model.positions_every_layer need absolute positions.")

    @property
    def prompted(self) -> bool:
        return not self.encoder_layers

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5 if self.scale_attention else 1.0

    def for_decoder(self) -> "Architecture":
        """This architecture with the decoder's sizes in `heads` and `feed_forward`."""
        return replace(
            self,
            heads=self.decoder_heads or self.heads,
            feed_forward=self.decoder_feed_forward or self.feed_forward,
        )
